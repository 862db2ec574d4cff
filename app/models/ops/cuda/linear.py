"""Matrix products whose bits ignore the number of rows.

The definition is the Triton kernel: one pass over the inputs, in order, into one float32 sum.
cuBLASLt without split-K sums alike and is faster on many rows, but does not promise to. So it is
used only for the shapes and heights on which it has matched the kernel at start-up.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ....sharding.layers import Linear
from .chip import Chip

log = logging.getLogger(__name__)

FEW_ROWS = 16


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, ROWS)
    m = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, INPUTS)
    live = m[None, :] < rows
    weights = weight + tl.minimum(n, outputs - 1).to(tl.int64)[:, None] * inputs + k[None, :]
    values = x + m.to(tl.int64)[None, :] * inputs + k[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, inputs, INPUTS):
        if EVEN:
            left, right = tl.load(weights + start), tl.load(values + start, live, 0.0)
        else:
            inside = start + k < inputs
            left = tl.load(weights + start, inside[None, :], 0.0)
            right = tl.load(values + start, live & inside[:, None], 0.0)
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[:, None]
    tl.store(
        y + m.to(tl.int64)[None, :] * outputs + n[:, None], total, live & (n < outputs)[:, None]
    )


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int


_MANY_ROWS_TILE = Tile(128, 128, 64, 3, 8)
_FEW_ROWS_STAGE_BYTES = (FEW_ROWS + 64) * 128 * 2


def one_pass_product(x: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight)
    y = x.new_empty(rows, outputs)
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    _product_kernel[(programs,)](
        x,
        weight,
        bias,
        y,
        rows,
        outputs,
        inputs,
        tile.rows,
        tile.outputs,
        tile.inputs,
        EVEN=inputs % tile.inputs == 0,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    return y


@dataclass
class _Shape:
    weight: Tensor  # any one of this shape
    biased: bool
    tile: Tile
    library_heights: set[int]


class Products:
    def __init__(self, chip: Chip) -> None:
        # Few rows are bound by memory, so what counts is how many loads are in flight.
        self._tile = Tile(FEW_ROWS, 64, 128, min(8, chip.shared_memory // _FEW_ROWS_STAGE_BYTES), 4)
        self.shapes: dict[tuple[torch.Size, bool], _Shape] = {}

    def build(self, weight: Tensor, bias: Tensor | None) -> Linear:
        biased = bias is not None
        fresh = _Shape(weight, biased, self._tile, set())
        return partial(
            _multiply, self.shapes.setdefault((weight.shape, biased), fresh), weight, bias
        )

    def prepare(self, row_counts: Sequence[int]) -> None:
        if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
            torch.backends.cuda.preferred_blas_library("cublaslt")
        matmul, no_split_k = torch.backends.cuda.matmul, (False, False)
        matmul.allow_bf16_reduced_precision_reduction = no_split_k
        matmul.allow_fp16_reduced_precision_reduction = no_split_k
        heights = [rows for rows in row_counts if rows > FEW_ROWS]
        for shape in self.shapes.values():
            _compare_with_library(shape, heights)


def _multiply(shape: _Shape, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if len(x) in shape.library_heights:
        return F.linear(x, weight, bias)
    return one_pass_product(x, weight, bias, shape.tile if len(x) <= FEW_ROWS else _MANY_ROWS_TILE)


def _compare_with_library(shape: _Shape, heights: list[int]) -> None:
    """Half of the outputs sum terms that cancel, so all that is left of them is the rounding."""
    weight = torch.randn_like(shape.weight)
    outputs, inputs = weight.shape
    x, half = weight.new_empty(FEW_ROWS, inputs).normal_(), inputs // 2
    x[:, half : 2 * half], weight[::2, half : 2 * half] = x[:, :half], -weight[::2, :half]
    bias = None
    if shape.biased:
        bias = weight.new_empty(outputs).normal_()
        bias[::2] = 0
    wanted = one_pass_product(x, weight, bias, shape.tile)
    for rows in heights:
        source = torch.arange(rows, device=x.device) % FEW_ROWS
        if torch.equal(F.linear(x[source], weight, bias), wanted[source]):
            shape.library_heights.add(rows)
    if unmatched := len(heights) - len(shape.library_heights):
        log.info("Triton computes %d heights of the %d x %d product.", unmatched, outputs, inputs)
        one_pass_product(x, weight, bias, _MANY_ROWS_TILE)  # compiles it
