"""The tuned GPU back end: Triton kernels, and faster matmuls where they give the same bits.

The token count picks a tile or a kernel from a small set. It never changes the order of a sum.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from ...sharding.layers import Linear
from ..base import FP8, Activation, Attention, Heads, Limits, Norm, Ops, QuantizedLinear
from ..experts import ExpertActivation, ExpertMatrices, Experts, Router
from ..lora import Lora
from ..quantized import Quantized
from ..recurrent import Recurrence, StateShape
from . import elementwise, gating, indexing, sampling
from .attention.fp8 import Fp8Attention
from .attention.latent import rotate_and_cache_latent
from .attention.paged import PagedAttention
from .attention.plan import PAGE
from .chip import Chip
from .delta import TiledRecurrence
from .launch import compile_only, start_triton
from .lora import TiledLora
from .matmul.dispatch import DenseLinear, Dispatcher, PackedLinear
from .matmul.fp8 import Fp8Linear
from .matmul.packed import PackedMatmul
from .matmul.per_head import per_head_matmul
from .moe.layer import ExpertLayer


class CudaOps(Ops):
    block_size = PAGE
    pads_rows = uses_graphs = True
    token_tile = 256

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        super().__init__(device, dtype)
        if device.type == "cuda":
            start_triton()
        self.chip = chip or Chip.of(device)
        self._dispatcher = Dispatcher(self.chip, device, dtype)
        self._quantized: list[Fp8Linear | PackedMatmul] = []
        self._experts: list[ExpertLayer] = []
        self._attentions = WeakSet[PagedAttention]()

    @property
    def _early(self) -> bool:
        """Triton's quantized matmuls, started early, would crowd onto a few SMs."""
        return all(self.chip.hopper and isinstance(p, PackedMatmul) for p in self._quantized)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return indexing.take(table, indices)

    def put_tokens(self, table: Tensor, cells: Tensor, tokens: Tensor, limit: int) -> None:
        indexing.put_tokens(table, cells, tokens, limit)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._dispatcher.build(weight, bias)

    def quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> QuantizedLinear:
        if matrix.rounds_inputs and self.chip.has_tma:
            self._quantized.append(rounding := Fp8Linear(matrix, bias, self.chip))
            return rounding
        self._quantized.append(packed := PackedMatmul(matrix, bias, self.dtype, self.chip))
        return self._dispatcher.build_packed(packed)

    def per_head_linear(self, weight: Tensor) -> Linear:
        return partial(per_head_matmul, weight.contiguous())

    def experts(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
    ) -> Experts:
        self._experts.append(ExpertLayer(router, gate_up, down, activation, self.dtype, self.chip))
        return self._experts[-1]

    def lora(self) -> Lora:
        return TiledLora(self, self.dtype)

    def compile(self, token_counts: Sequence[int], steps: Callable[[], None]) -> None:
        layers: list[Fp8Linear | PackedMatmul | ExpertLayer] = [*self._quantized, *self._experts]
        calls = {p.variant(tokens): (p, tokens) for p in layers for tokens in token_counts}
        with ThreadPoolExecutor() as pool, compile_only():
            for attention in self._attentions:
                pool.submit(attention.compile)
            steps()
            self._dispatcher.precompile(token_counts, pool)
            self._dispatcher.compile(token_counts)
            for linear, tokens in calls.values():
                linear(torch.empty(tokens, linear.inputs, dtype=self.dtype, device=self.device))

    def prepare(self, token_counts: Sequence[int]) -> None:
        """Loading is over. Waking torch's threads to stage an upload would only delay a step."""
        torch.set_num_threads(1)
        self._dispatcher.prepare(token_counts)
        for attention in self._attentions:
            attention.prepare()
        for layer in self._experts:
            layer.prepare()

    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return elementwise.norm(x, residual, norm, self._early)

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        elementwise.norm(x, None, norm, self._early, out=x)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return gating.gate(x, gates, self._early)

    def gated_sum(self, weight: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return lambda total, term, x: gating.gated_sum(total, term, x, weight, self._early)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return gating.soft_cap(logits, cap)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return elementwise.activate(x, activation, gated)

    def activated(self, linear: Linear, activation: Activation, gated: bool) -> Linear:
        if isinstance(linear, DenseLinear | PackedLinear):
            return self._dispatcher.activated(linear, activation, gated)
        return super().activated(linear, activation, gated)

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
        options = self._early, value_norm, query_gains, cache_scales
        return elementwise.rotate_and_cache(qkv, cache, positions, slots, rope, qk_norms, *options)

    rotate_and_cache_latent = staticmethod(rotate_and_cache_latent)

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        kind = Fp8Attention if self.cache_dtype == FP8 else PagedAttention
        self._attentions.add(attention := kind(self, heads, limits, causal, self.chip, self._early))
        return attention

    def recurrence(self, shape: StateShape) -> Recurrence:
        return TiledRecurrence(shape, self)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(logits, draws)

    def truncate(self, scores: Tensor, draws: Tensor, tokens: Tensor) -> None:
        sampling.truncate(scores, draws, tokens)

    def logprobs(
        self, logits: Tensor, tokens: Tensor, top: int, limit: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top, limit)
