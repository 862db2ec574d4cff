"""The tuned CPU back end: a few C kernels, compiled for the host when they are first needed.

They compute in float32, and a result's bits depend on neither the batch nor the thread count.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ...sharding.group import Group
from ...sharding.layers import Linear, ParallelVocabulary
from ..base import FP8, Activation, Attention, Heads, Limits, Norm, Ops
from ..experts import ExpertActivation, ExpertMatrices, Router
from ..lora import AdaptedLinear, Lora
from ..quantized import Quantized
from ..recurrent import Recurrence, StateShape
from ..reference import sampling
from .attention import PagedAttention
from .delta import DeltaRecurrence
from .experts import PackedExperts
from .formats import ACTIVATIONS, FORMATS, address, dense, dense_rows
from .library import load_kernels
from .linear import DenseLinear, PackedLinear, PerHeadLinear, QuantLinear
from .lora import TiledLora
from .memory import Arena, empty

_MLP_TOKENS = 96


class CpuOps(Ops):
    block_size = 16
    pads_rows = uses_graphs = False
    widens_weights = True

    def __init__(self, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        """Raises BuildError. The threads belong to the process, so the latest count holds."""
        super().__init__(device, dtype)
        self._kernels, self._arena = load_kernels(), Arena()
        self._kernels.set_threads(threads)
        self._linears: list[PackedLinear] = []

    def linear(self, weight: Tensor, bias: Tensor | None) -> DenseLinear:
        self._linears.append(linear := DenseLinear(self._kernels, self._arena, weight, bias))
        return linear

    def quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> QuantLinear:
        self._linears.append(linear := QuantLinear(self._kernels, self._arena, matrix, bias))
        return linear

    def per_head_linear(self, weight: Tensor) -> PerHeadLinear:
        return PerHeadLinear(self._kernels, self._arena, weight)

    def experts(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
    ) -> PackedExperts:
        experts = PackedExperts(self._kernels, self._arena, router, gate_up, down, activation)
        self._linears.append(experts.router)
        return experts

    def lora(self) -> Lora:
        return TiledLora(self, self._kernels)

    def vocabulary(
        self, group: Group, size: int, table: Tensor, head: Linear | None
    ) -> ParallelVocabulary:
        """The embedding is packed like any other matrix, so that a tied head shares its memory."""
        packed = self.linear(table, None)
        return ParallelVocabulary(
            group, size, partial(packed.rows, dtype=self.dtype), head or packed
        )

    def prepare(self, token_counts: Sequence[int]) -> None:
        """Loading is over. Torch's threads would spin on the kernels' cores after each use."""
        torch.set_num_threads(1)
        for linear, following in pairwise(self._linears):
            linear.precede(following)
        with suppress(AttributeError):  # only glibc keeps the memory that loading has freed
            ctypes.CDLL(None).malloc_trim(0)

    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        dtype, kept = x.dtype, norm.weight.dtype
        inner = None if norm.inner is None else dense(norm.inner, kept)
        x, residual = dense(x, dtype), None if residual is None else dense(residual, dtype)
        rows, width = x.shape
        y = empty(rows, width, dtype)
        self._kernels.norm(
            x.data_ptr(),
            address(residual),
            y.data_ptr(),
            norm.weight.data_ptr(),
            address(norm.bias),
            address(inner),
            norm.eps,
            norm.scale,
            rows,
            width,
            FORMATS[dtype],
            FORMATS[kept],
        )
        return y, x if residual is None else residual

    def activate(
        self, x: Tensor, activation: Activation, gated: bool, out: Tensor | None = None
    ) -> Tensor:
        x = x.contiguous()
        rows, width = x.shape
        width //= 1 + gated
        y, kind = empty(rows, width, x.dtype) if out is None else out, ACTIVATIONS[activation]
        self._kernels.activate(
            x.data_ptr(), y.data_ptr(), rows, width, kind, gated, FORMATS[x.dtype]
        )
        return y

    def activated(self, linear: Linear, activation: Activation, gated: bool) -> Linear:
        """Some tokens at a time, since the matmul's result is a step's largest tensor."""
        if isinstance(linear, AdaptedLinear):  # whose plan is of all tokens
            return super().activated(linear, activation, gated)

        def in_blocks(x: Tensor) -> Tensor:
            if x.shape[0] <= _MLP_TOKENS:
                return self.activate(linear(x), activation, gated)
            y = None
            for start in range(0, len(x), _MLP_TOKENS):
                block = linear(x[start : start + _MLP_TOKENS])
                y = empty(len(x), block.shape[1] // (1 + gated), x.dtype) if y is None else y
                self.activate(block, activation, gated, y[start:])
                del block
            assert y is not None
            return y

        return in_blocks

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
        """Each page of keys is stored transposed, as this back end's attention reads it."""
        dtype = qkv.dtype if cache.dtype == FP8 else cache.dtype
        qkv = dense(qkv, dtype)
        positions, slots = dense(positions, torch.int32), dense(slots, torch.int32)
        (rows, width), (_, _, kv_heads, _, dim) = qkv.shape, cache.shape
        query_heads = width // dim - 2 * kv_heads
        queries = empty(rows, query_heads * dim, dtype)
        self._kernels.rotate_and_cache(
            qkv.data_ptr(),
            queries.data_ptr(),
            cache.data_ptr(),
            positions.data_ptr(),
            slots.data_ptr(),
            address(rope),
            qk_norms and qk_norms[0].weight.data_ptr(),
            qk_norms and qk_norms[1].weight.data_ptr(),
            address(query_gains),
            address(cache_scales),
            qk_norms[0].eps if qk_norms else 0,
            value_norm,
            rows,
            query_heads,
            kv_heads,
            dim,
            0 if rope is None else rope.shape[1] // 2,
            FORMATS[dtype],
            FORMATS[qk_norms[0].weight.dtype] if qk_norms else 0,
        )
        return queries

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
        dtype, (rows, heads, rotary), dim = cache.dtype, queries.shape, cache.shape[-1]
        absorbed, norm_weight = dense(absorbed, dtype), dense(norm.weight, dtype)
        queries, kv = dense_rows(queries, dtype), dense_rows(kv, dtype)
        positions, slots = dense(positions, torch.int32), dense(slots, torch.int32)
        out = empty(rows, heads * dim, dtype)
        self._kernels.rotate_and_cache_latent(
            *map(address, (absorbed, queries, kv, out, cache, positions, slots, rope, norm_weight)),
            *(norm.eps, queries.stride(0), queries.stride(1), kv.stride(0)),
            *(rows, heads, dim - rotary, rotary // 2, interleaved, FORMATS[dtype]),
        )
        return out

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        return PagedAttention(self, heads, limits, causal, self._kernels)

    def recurrence(self, shape: StateShape) -> Recurrence:
        return DeltaRecurrence(shape, self._kernels)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        logits, draws = logits if logits.stride(1) == 1 else logits.contiguous(), draws.contiguous()
        tokens = draws.new_empty(len(logits))
        self._kernels.sample(
            logits.data_ptr(),
            draws.data_ptr(),
            tokens.data_ptr(),
            *logits.shape,
            logits.stride(0),
            FORMATS[logits.dtype],
        )
        return tokens

    def truncate(self, scores: Tensor, draws: Tensor, tokens: Tensor) -> None:
        self._kernels.truncate_scores(scores.data_ptr(), draws.data_ptr(), *scores.shape)

    def logprobs(
        self, logits: Tensor, tokens: Tensor, top: int, limit: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top, limit)
