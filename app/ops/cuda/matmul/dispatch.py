"""Chooses, for each height, the fastest of the products that give the same bits.

The definitions are `one_pass_product` and `PackedProduct`. The streamed products are faster on few
rows, and cuBLASLt on many. Each is used only for the shapes and heights on which it has matched at
start-up.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ....sharding.layers import Linear
from ...base import Activation
from ..chip import Chip
from ..elementwise import activate
from .cublas import heights_for_library
from .dense import FEW_ROWS, Tile, one_pass_product
from .packed import PackedProduct

if TYPE_CHECKING:
    from .streamed import StreamedProducts

log = logging.getLogger(__name__)

_SOME_ROWS_TILE = Tile(64, 64, 128, 3, 4)
_MANY_ROWS_TILE = Tile(128, 128, 64, 3, 8)
_SOME_ROWS = 2 * _SOME_ROWS_TILE.rows


@dataclass
class _Shape:
    weight: Tensor  # any one of this shape
    bias: Tensor | None
    few_rows_tile: Tile
    tallest: int = 0  # of the inputs so far
    library_heights: set[int] = field(default_factory=set)
    streamed: "StreamedProducts | None" = None
    activations: set[tuple[Activation, bool]] = field(default_factory=set)


@dataclass(frozen=True)
class Product:
    weight: Tensor
    bias: Tensor | None
    shape: _Shape

    def __call__(
        self, x: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        rows, shape = len(x), self.shape
        if activation and rows > _SOME_ROWS_TILE.rows:
            return activate(self(x), activation, gated)
        if not activation and rows in shape.library_heights:
            return F.linear(x, self.weight, self.bias)
        if rows <= FEW_ROWS and shape.streamed:
            return shape.streamed(x, self.weight, self.bias, activation, gated)
        shape.tallest = max(shape.tallest, rows)
        tile = _SOME_ROWS_TILE if rows <= _SOME_ROWS else _MANY_ROWS_TILE
        tile = shape.few_rows_tile if rows <= FEW_ROWS else tile
        return one_pass_product(x, self.weight, self.bias, tile, activation, gated)


@dataclass
class Packed:
    matrix: PackedProduct
    bytes: int
    streamed: "StreamedProducts | None" = None

    def __call__(
        self, x: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        if len(x) <= FEW_ROWS and self.streamed:
            return self.streamed.packed(x, self.matrix, activation, gated)
        return activate(self.matrix(x), activation, gated) if activation else self.matrix(x)


class Products:
    def __init__(self, chip: Chip, device: torch.device, dtype: torch.dtype) -> None:
        self._chip, self._device, self._dtype = chip, device, dtype
        # Few rows are bound by memory, so what counts is how many loads are in flight.
        stages = min(8, chip.shared_memory // ((FEW_ROWS + 64) * 128 * 2))
        self._few_rows_tile = Tile(FEW_ROWS, 64, 128, stages, 4)
        self._shapes: dict[tuple[torch.Size, bool], _Shape] = {}
        self._packed: dict[Hashable, list[Packed]] = {}
        self._activations: set[Activation] = set()

    def build(self, weight: Tensor, bias: Tensor | None) -> Product:
        fresh = _Shape(weight, bias, self._few_rows_tile)
        return Product(weight, bias, self._shapes.setdefault((weight.shape, bias is None), fresh))

    def build_packed(self, matrix: PackedProduct) -> Packed:
        product = Packed(matrix, matrix.bytes)
        self._packed.setdefault(matrix.variant(FEW_ROWS), []).append(product)
        return product

    def activated(self, product: Product | Packed, activation: Activation, gated: bool) -> Linear:
        self._activations.add(activation)
        if isinstance(product, Product):
            product.shape.activations.add((activation, gated))
        return lambda x: product(x, activation, gated)

    def rehearse(self, row_counts: Sequence[int]) -> None:
        """Call every kernel that these heights can need."""
        heights = {min(rows, _SOME_ROWS + 1) for rows in row_counts}
        for shape in self._shapes.values():
            product = Product(shape.weight, shape.bias, shape)
            for rows in heights:
                for activation, gated in (None, False), *shape.activations:
                    product(shape.weight.new_empty(rows, shape.weight.shape[1]), activation, gated)
        self._tabulate()

    def prepare(self, row_counts: Sequence[int]) -> None:
        self._tabulate()
        for shape in self._shapes.values():
            x, weight, bias = _telling_operands(shape)
            wanted = one_pass_product(x, weight, bias, shape.few_rows_tile)
            # Once the largest step has run, it is known that the head never sees a whole prompt.
            heights = [rows for rows in row_counts if FEW_ROWS < rows <= (shape.tallest or rows)]
            shape.library_heights |= heights_for_library(x, weight, bias, wanted, heights)
            if left := len(set(heights) - shape.library_heights):
                log.info("Triton computes %d heights of the %d x %d product.", left, *weight.shape)
            if (streamed := self._streamed) and streamed.takes(weight):
                if all(streamed(x[:n], weight, bias).equal(wanted[:n]) for n in (1, FEW_ROWS)):
                    shape.streamed = streamed
                else:
                    log.info("Triton computes few rows of the %d x %d product.", *weight.shape)
        for alike in self._packed.values():
            if self._streams(alike[0].matrix):
                for product in alike:
                    product.streamed = self._streamed

    def _streams(self, matrix: PackedProduct) -> bool:
        if not (streamed := self._streamed) or not streamed.takes_packed(matrix):
            return False
        x = torch.randn(FEW_ROWS, matrix.inputs, dtype=self._dtype, device=self._device)
        wanted = matrix(x)
        if all(streamed.packed(x[:n], matrix).equal(wanted[:n]) for n in (1, FEW_ROWS)):
            return True
        log.info("Triton computes few rows of the %d x %d product.", matrix.outputs, matrix.inputs)
        return False

    def _tabulate(self) -> None:
        if self._streamed:
            for activation in self._activations:
                self._streamed.tabulate(activation, self._device)

    @cached_property
    def _streamed(self) -> "StreamedProducts | None":
        if not self._chip.hopper:
            return None
        try:
            from .streamed import StreamedProducts

            return StreamedProducts(self._chip, self._dtype)
        except (ImportError, RuntimeError) as error:
            log.warning("Small batches will be slower, for lack of a working NVRTC: %s", error)
            return None


def _telling_operands(shape: _Shape) -> tuple[Tensor, Tensor, Tensor | None]:
    """Half of the outputs sum terms that cancel, so all that is left of them is the rounding."""
    weight = torch.randn_like(shape.weight)
    outputs, inputs = weight.shape
    x, half = weight.new_empty(FEW_ROWS, inputs).normal_(), inputs // 2
    x[:, half : 2 * half], weight[::2, half : 2 * half] = x[:, :half], -weight[::2, :half]
    bias = None
    if shape.bias is not None:
        bias = weight.new_empty(outputs).normal_()
        bias[::2] = 0
    return x, weight, bias
