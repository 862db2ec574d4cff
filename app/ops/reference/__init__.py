"""The reference ops, in plain PyTorch. They run on any device, and define what is right.

Stock operators pick their algorithm by shape, so these keep shapes fixed wherever a sum's order
could depend on them.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...sharding.layers import Linear
from ..base import Activation, Attention, Heads, Limits, Norm, Ops, QuantizedLinear
from ..experts import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertActivation, ExpertMatrices, Experts, Router
from ..lora import Lora
from ..quantized import FP8_MAX, Quantized
from ..recurrent import Recurrence, StateShape
from . import sampling
from .attention import ReferenceAttention
from .delta import ReferenceRecurrence
from .experts import ReferenceExperts
from .linear import TiledLinear
from .lora import ReferenceLora
from .packed_linear import PackedLinear


class ReferenceOps(Ops):
    block_size = 16
    pads_rows = uses_graphs = False

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return TiledLinear(weight, bias)

    def quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> QuantizedLinear:
        return PackedLinear(matrix, bias)

    def per_head_linear(self, weight: Tensor) -> Linear:
        linears = [TiledLinear(matrix.contiguous(), None) for matrix in weight]
        return lambda x: torch.cat([linear(x[:, head]) for head, linear in enumerate(linears)], 1)

    def experts(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
    ) -> Experts:
        if activation == "clamped_swiglu":
            return ReferenceExperts(router, gate_up, down, _clamped_swiglu)
        return ReferenceExperts(router, gate_up, down, lambda x: self.activate(x, activation, True))

    def lora(self) -> Lora:
        return ReferenceLora(self, torch.float32)

    def prepare(self, token_counts: Sequence[int]) -> None:
        """Tiled matmuls take any token count as they are."""

    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if residual is not None and norm.inner is not None:
            term = _normalize(x.float(), Norm(norm.inner, None, norm.eps))
            total = term.add_(residual).mul_(norm.scale).to(x.dtype)
        else:
            total = x if residual is None else x + residual
        return _normalize(total.float(), norm).to(x.dtype), total

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return _activation(x.float(), activation).to(x.dtype)
        gate, up = x.float().chunk(2, dim=1)
        return (_activation(gate, activation) * up).to(x.dtype)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rope: Tensor | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
        value_norm: bool = False,
        query_gains: Tensor | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        _, _, kv_heads, _, dim = cache.shape
        heads = qkv.to(torch.float32, copy=True).view(len(qkv), -1, dim)
        count = heads.shape[1] - 2 * kv_heads
        queries, keys, values = heads.tensor_split([count, count + kv_heads], 1)
        if qk_norms:
            for part, norm in zip((queries, keys), qk_norms, strict=True):
                part.copy_(_normalize(part.contiguous(), norm))
            if value_norm:
                values.copy_(F.rms_norm(values.contiguous(), [dim], eps=qk_norms[0].eps))
        if rope is not None:
            _rotate(heads[:, : count + kv_heads, : rope.shape[1]], rope[positions])
        if query_gains is not None:
            queries *= query_gains[positions, None, None]
        if kv_heads:
            _store(heads[:, count:], cache, slots, cache_scales)
        return queries.flatten(1).to(qkv.dtype)

    def rotate_and_cache_latent(
        self,
        absorbed: Tensor,
        queries: Tensor,
        kv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rope: Tensor,
        norm: Norm,
        interleaved: bool,
    ) -> Tensor:
        latent = len(norm.weight)
        rotated = torch.cat([queries, kv[:, None, latent:]], 1).float()
        _rotate(rotated, rope[positions], interleaved)
        normalized = _normalize(kv[:, :latent].float().contiguous(), norm)
        _store(torch.cat([normalized, rotated[:, -1]], 1), cache, slots)
        parts = absorbed.unflatten(1, (-1, latent)), rotated[:, :-1].to(absorbed.dtype)
        return torch.cat(parts, 2).flatten(1)

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        return ReferenceAttention(self, heads, limits, causal)

    def recurrence(self, shape: StateShape) -> Recurrence:
        return ReferenceRecurrence(shape)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(logits, draws)

    def truncate(self, scores: Tensor, draws: Tensor, tokens: Tensor) -> None:
        sampling.truncate(scores, draws)

    def logprobs(
        self, logits: Tensor, tokens: Tensor, top: int, limit: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top, limit)


def _rotate(heads: Tensor, angles: Tensor, interleaved: bool = False) -> None:
    """In place. `angles` has each token's row of the RoPE table."""
    cos, sin = angles[:, None].chunk(2, dim=2)
    first, second = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=2)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _store(entries: Tensor, cache: Tensor, slots: Tensor, scales: Tensor | None = None) -> None:
    _, parts, kv_heads, block_size, dim = cache.shape
    if scales is None:
        entries = entries.to(cache.dtype).nan_to_num(0, 0, 0)
    else:
        scaled = (entries / scales.view(-1, 1)).nan_to_num(0).clamp(-FP8_MAX, FP8_MAX)
        entries = scaled.to(cache.dtype)
    if slots.min() < 0:
        entries, slots = entries[slots >= 0], slots[slots >= 0]
    cache[slots // block_size, :, :, slots % block_size] = entries.view(-1, parts, kv_heads, dim)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.eps)
    return F.layer_norm(x, x.shape[-1:], norm.weight.float(), norm.bias.float(), norm.eps)


def _clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (gate / (gate * -SWIGLU_ALPHA).exp_().add_(1) * (up + 1)).to(x.dtype)


def _activation(x: Tensor, activation: Activation) -> Tensor:
    """Spelled out, because F.silu and F.gelu round a tensor's last few elements differently."""
    match activation:
        case "silu":
            return x / (-x).exp_().add_(1)
        case "gelu":
            return (x * math.sqrt(0.5)).erf_().add_(1).mul_(x).mul_(0.5)
        case "gelu_tanh":
            inner = (x * x).mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(2 / math.pi))
            return inner.tanh_().add_(1).mul_(x).mul_(0.5)
        case "relu":
            return x.relu()
