"""The tuned GPU back end: Triton kernels, and faster products where they give the same bits.

No kernel is specialized on the token count, so each has one variant for all batch sizes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...sharding.layers import Linear
from ..base import Activation, Attention, Heads, Limits, Norm, Ops, QuantizedLinear
from ..quantized import Quantized
from . import elementwise, indexing, sampling
from .attention.paged import PagedAttention
from .attention.plan import PAGE
from .chip import Chip
from .launch import rehearsal
from .matmul.dispatch import Packed, Product, Products
from .matmul.fp8 import Fp8Product
from .matmul.packed import PackedProduct


class CudaOps(Ops):
    block_size = PAGE
    pads_rows = uses_graphs = True
    row_tile = 256

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        super().__init__(device, dtype)
        self.chip = chip or Chip.of(device)
        self._products = Products(self.chip, device, dtype)
        self._quantized: list[Fp8Product | PackedProduct] = []

    @property
    def _early(self) -> bool:
        """Triton's quantized products, started early, would crowd onto a few processors."""
        return all(self.chip.hopper and isinstance(p, PackedProduct) for p in self._quantized)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return indexing.take(table, indices)

    def put_tokens(self, table: Tensor, cells: Tensor, tokens: Tensor, limit: int) -> None:
        indexing.put_tokens(table, cells, tokens, limit)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._products.build(weight, bias)

    def quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> QuantizedLinear:
        if matrix.rounds_inputs and self.chip.copy_engine:
            self._quantized.append(rounding := Fp8Product(matrix, bias, self.chip))
            return rounding
        self._quantized.append(packed := PackedProduct(matrix, bias, self.dtype, self.chip))
        return self._products.build_packed(packed)

    def compile(self, row_counts: Sequence[int], steps: Callable[[], None]) -> None:
        calls = {p.variant(rows): (p, rows) for p in self._quantized for rows in row_counts}
        with rehearsal():
            steps()
            self._products.rehearse(row_counts)
            for product, rows in calls.values():
                product(torch.empty(rows, product.inputs, dtype=self.dtype, device=self.device))

    def prepare(self, row_counts: Sequence[int]) -> None:
        """Loading is over. Waking torch's threads to stage an upload would only delay a step."""
        torch.set_num_threads(1)
        self._products.prepare(row_counts)

    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return elementwise.norm(x, residual, norm, self._early)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return elementwise.activate(x, activation, gated)

    def activated(self, linear: Linear, activation: Activation, gated: bool) -> Linear:
        if isinstance(linear, Product | Packed):
            return self._products.activated(linear, activation, gated)
        return super().activated(linear, activation, gated)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rope: Tensor | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        return elementwise.rotate_and_cache(
            qkv, cache, positions, slots, rope, qk_norms, self._early
        )

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        return PagedAttention(self, heads, limits, causal, self.chip, self._early)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(logits, draws)

    def logprobs(
        self, logits: Tensor, tokens: Tensor, top: int, limit: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.logprobs(logits, tokens, top, limit)
