"""Matmuls on FP8 tensor cores, from Hopper on. Each token has a scale of its own.

Every tile is a multiple of 64 outputs on whole warp groups, so all of them sum with the same
instruction, in one pass over the inputs.
"""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...quantized import FP8_MAX, Quantized
from ..chip import Chip
from ..launch import await_inputs, launch
from .dense import FEW_TOKENS, Tile

_ALIGNMENT = 256  # the longest step over the inputs
_BAND = 8  # row tiles that run together, so that they find each other's weights in the cache


@triton.jit
def _round_kernel(
    x: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values)), 1e-12)
    values *= tl.div_rn(LARGEST, largest)
    tl.store(rounded + row * WIDTH + columns, values.to(tl.float8e4nv), columns < WIDTH)
    tl.store(scales + row, largest / LARGEST)


@triton.jit(do_not_specialize=["rows"])
def _fp8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    await_inputs()
    band_tiles = BAND * tl.cdiv(outputs, OUTPUTS)
    first, place = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    band = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    m = (first + place % band) * ROWS + tl.arange(0, ROWS)
    n = place // band * OUTPUTS + tl.arange(0, OUTPUTS)
    k, live = tl.arange(0, INPUTS), m < rows
    weights = weight + tl.minimum(n, outputs - 1).to(tl.int64)[:, None] * width + k[None, :]
    values = x + m.to(tl.int64)[None, :] * width + k[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, width, INPUTS):
        total = tl.dot(tl.load(weights + start), tl.load(values + start, live[None, :], 0.0), total)
    total *= tl.load(scales + n, n < outputs)[:, None]
    total *= tl.load(x_scales + m, live)[None, :]
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[:, None]
    wanted = live[None, :] & (n < outputs)[:, None]
    tl.store(y + m.to(tl.int64)[None, :] * outputs + n[:, None], total, wanted)


_FEW_TOKENS_TILE = Tile(FEW_TOKENS, 64, 128, 5, 4)
_DEEP_FEW_TOKENS_TILE = Tile(FEW_TOKENS, 64, 256, 8, 4)  # for a program with an SM to itself
_LEAST_STAGES = 3  # with fewer, loads do not overlap the arithmetic
_TILES = (
    Tile(256, 128, 128, 4, 8),
    Tile(128, 128, 128, 3, 8),
    Tile(64, 128, 128, 4, 8),
    Tile(64, 64, 256, 5, 4),
    Tile(32, 64, 256, 6, 4),
)


class Fp8Linear:
    def __init__(self, matrix: Quantized, bias: Tensor | None, chip: Chip) -> None:
        self.inputs, self._bias, self._chip = matrix.codes.shape[1], bias, chip
        codes = F.pad(matrix.codes, (0, -self.inputs % _ALIGNMENT))
        self._weight = codes.contiguous().view(torch.float8_e4m3fn)
        self._scales = matrix.scales.flatten().clone()
        self.bytes = self._weight.nbytes + self._scales.nbytes
        fitted = (tile.fitted(chip, itemsize=1) for tile in _TILES)
        self._tiles = [tile for tile in fitted if tile.stages >= _LEAST_STAGES]

    def variant(self, rows: int) -> Hashable:
        """Calls that agree in this run the same compiled kernels."""
        return len(self._weight), self.inputs, self._bias is None, self._tile(rows)

    def __call__(self, x: Tensor) -> Tensor:
        rows, (outputs, width) = len(x), self._weight.shape
        rounded, x_scales = self._weight.new_empty(rows, width), self._scales.new_empty(rows)
        block = triton.next_power_of_2(width)
        warps = min(max(block // 512, 1), 16)
        launch(
            _round_kernel,
            (rows,),
            x,
            rounded,
            x_scales,
            self.inputs,
            width,
            FP8_MAX,
            block,
            num_warps=warps,
        )
        y, tile = x.new_empty(rows, outputs), self._tile(rows)
        launch(
            _fp8_kernel,
            (self._programs(rows, tile),),
            rounded,
            x_scales,
            self._weight,
            self._scales,
            self._bias,
            y,
            rows,
            outputs,
            width,
            tile.rows,
            tile.outputs,
            tile.inputs,
            _BAND,
            num_stages=tile.stages,
            num_warps=tile.warps,
        )
        return y

    def _tile(self, rows: int) -> Tile:
        """The one that leaves the busiest SM the least to load."""
        sm_count = self._chip.sm_count
        if rows <= FEW_TOKENS:
            alone = self._programs(rows, _FEW_TOKENS_TILE) <= sm_count
            tile = _DEEP_FEW_TOKENS_TILE if alone else _FEW_TOKENS_TILE
            return tile.fitted(self._chip, itemsize=1)
        return min(
            self._tiles,
            key=lambda t: -(-self._programs(rows, t) // sm_count) * (t.rows + t.outputs),
        )

    def _programs(self, rows: int, tile: Tile) -> int:
        return -(-rows // tile.rows) * -(-len(self._weight) // tile.outputs)
