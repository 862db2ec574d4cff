"""Chooses, for each height, the fastest of the products that give the same bits.

The definition is `one_pass_product`. cuBLASLt without split-K sums alike and is faster on many
rows, but does not promise to. So it is used only for the shapes and heights on which it has
matched that kernel at start-up.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ....sharding.layers import Linear
from ..base import Activation
from .chip import Chip
from .elementwise import activate
from .linear import FEW_ROWS, Tile, one_pass_product

log = logging.getLogger(__name__)

_SOME_ROWS_TILE = Tile(64, 64, 128, 3, 4)
_MANY_ROWS_TILE = Tile(128, 128, 64, 3, 8)


@dataclass
class _Shape:
    weight: Tensor  # any one of this shape
    bias: Tensor | None
    few_rows_tile: Tile
    tallest: int = 0  # of the inputs so far
    library_heights: set[int] = field(default_factory=set)
    activated: dict[tuple[Activation, bool], Linear] = field(default_factory=dict)


@dataclass(frozen=True)
class Product:
    weight: Tensor
    bias: Tensor | None
    shape: _Shape

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) in self.shape.library_heights:
            return F.linear(x, self.weight, self.bias)
        self.shape.tallest = max(self.shape.tallest, len(x))
        tile = self.shape.few_rows_tile if len(x) <= FEW_ROWS else _MANY_ROWS_TILE
        return one_pass_product(x, self.weight, self.bias, tile)


class Products:
    def __init__(self, chip: Chip) -> None:
        # Few rows are bound by memory, so what counts is how many loads are in flight.
        stages = min(8, chip.shared_memory // ((FEW_ROWS + 64) * 128 * 2))
        self._few_rows_tile = Tile(FEW_ROWS, 64, 128, stages, 4)
        self._shapes: dict[tuple[torch.Size, bool], _Shape] = {}

    def build(self, weight: Tensor, bias: Tensor | None) -> Product:
        fresh = _Shape(weight, bias, self._few_rows_tile)
        return Product(weight, bias, self._shapes.setdefault((weight.shape, bias is None), fresh))

    def activated(self, product: Product, activation: Activation, gated: bool) -> Linear:
        def multiply(x: Tensor) -> Tensor:
            if len(x) <= _SOME_ROWS_TILE.rows:
                tile = self._few_rows_tile if len(x) <= FEW_ROWS else _SOME_ROWS_TILE
                return one_pass_product(x, product.weight, product.bias, tile, activation, gated)
            return activate(product(x), activation, gated)

        product.shape.activated[activation, gated] = multiply
        return multiply

    def rehearse(self, row_counts: Sequence[int]) -> None:
        """Call every kernel that these heights can need."""
        heights = {min(rows, _SOME_ROWS_TILE.rows + 1) for rows in row_counts}
        for shape in self._shapes.values():
            weight = shape.weight
            products: list[Linear] = [Product(weight, shape.bias, shape), *shape.activated.values()]
            for rows in heights:
                for product in products:
                    product(weight.new_empty(rows, weight.shape[1]))

    def prepare(self, row_counts: Sequence[int]) -> None:
        if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
            torch.backends.cuda.preferred_blas_library("cublaslt")
        matmul, no_split_k = torch.backends.cuda.matmul, (False, False)
        matmul.allow_bf16_reduced_precision_reduction = no_split_k
        matmul.allow_fp16_reduced_precision_reduction = no_split_k
        for shape in self._shapes.values():
            # Once the largest step has run, it is known that the head never sees a whole prompt.
            heights = [rows for rows in row_counts if FEW_ROWS < rows <= (shape.tallest or rows)]
            _compare_with_library(shape, heights)


def _compare_with_library(shape: _Shape, heights: list[int]) -> None:
    """Half of the outputs sum terms that cancel, so all that is left of them is the rounding."""
    weight = torch.randn_like(shape.weight)
    outputs, inputs = weight.shape
    x, half = weight.new_empty(FEW_ROWS, inputs).normal_(), inputs // 2
    x[:, half : 2 * half], weight[::2, half : 2 * half] = x[:, :half], -weight[::2, :half]
    bias = None
    if shape.bias is not None:
        bias = weight.new_empty(outputs).normal_()
        bias[::2] = 0
    wanted = one_pass_product(x, weight, bias, shape.few_rows_tile)
    for rows in heights:
        source = torch.arange(rows, device=x.device) % FEW_ROWS
        if torch.equal(F.linear(x[source], weight, bias), wanted[source]):
            shape.library_heights.add(rows)
    if unmatched := len(heights) - len(shape.library_heights):
        log.info("Triton computes %d heights of the %d x %d product.", unmatched, outputs, inputs)
