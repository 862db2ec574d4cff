"""Matmuls that unpack their weights in registers. One kernel serves every format.

With so few bytes to read, a program for each tile of outputs would leave the chip idle. So the
chunks of inputs are dealt in turn to segments, whose number the matrix's shape fixes. Each is
summed from zero, and the sums are added in order: by several programs for few rows and by one for
many, with the same bits.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...quantized import Kind, Quantized, Runs, in_runs
from ..chip import Chip
from ..launch import await_inputs, launch
from . import unpack
from .dense import FEW_TOKENS, Tile

CHUNK = 128  # inputs in one step; four threads share them, and each has four cells of eight
WARP_LINES = 16  # outputs that a warp sums
WARPS_PER_SM = 28  # at most
_ENOUGH_WARPS, _WARP_SCHEDULERS = 12, 4  # of an SM
_MAX_SEGMENTS = 8
_SEGMENT_CHUNKS = 4  # at least


@triton.jit
def unpack_chunk(
    first: tl.tensor,
    second: tl.tensor,
    factors: tl.tensor,
    UNPACK: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """[output, cell] to [output, input]. Each weight is already in the thread that needs it."""
    outputs: tl.constexpr = first.shape[0]
    runs: tl.constexpr = factors.shape[1]
    factors = tl.broadcast_to(factors[:, None, :, None], (outputs, 4, runs, 4 // runs))
    w0, w1, w2, w3, w4, w5, w6, w7 = tl.inline_asm_elementwise(
        UNPACK,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r",
        [first, second, factors.reshape(outputs, 16)],
        (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    even, odd = tl.join(tl.join(w0, w4), tl.join(w2, w6)), tl.join(tl.join(w1, w5), tl.join(w3, w7))
    by_thread = tl.join(even, odd).reshape(outputs, 4, 32 // ADJACENT, ADJACENT)
    return by_thread.permute(0, 2, 1, 3).reshape(outputs, 128)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Wait here for a chunk's dots, all at once.

    Otherwise Triton 3.6 leaves them in flight, even where a branch reads them, and ptxas answers
    by waiting after each one.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)


@triton.jit(do_not_specialize=["rows", "chunks", "segments"])
def _packed_kernel(
    x: tl.tensor,
    cells: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    padded_outputs: tl.tensor,
    chunks: tl.tensor,
    segments: tl.tensor,
    UNPACK: tl.constexpr,
    WORDS: tl.constexpr,
    RUNS: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Given `sums`, a program takes one segment, and the last of a tile to finish adds them up."""
    tile, segment = tl.program_id(0), tl.program_id(1)
    row_tiles = tl.cdiv(rows, ROWS)
    m = tile % row_tiles * ROWS + tl.arange(0, ROWS)
    n = tile // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    k, live = tl.arange(0, 128), m[None, :] < rows
    cells += n[:, None] * 16 + tl.arange(0, 16)[None, :]
    factors += n[:, None] * RUNS + tl.arange(0, RUNS)[None, :]
    values = x + m.to(tl.int64)[None, :] * inputs + k[:, None]

    await_inputs()
    total, part = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.zeros((OUTPUTS, ROWS), tl.float32)
    chunk = segment
    for _ in range(chunks if sums is None else tl.cdiv(chunks - segment, segments)):
        first = tl.load(cells + chunk * WORDS * padded_outputs * 16)
        second = tl.load(cells + (chunk * 2 + 1) * padded_outputs * 16) if WORDS == 2 else first
        scaling = tl.load(factors + chunk * padded_outputs * RUNS)
        right = tl.load(values + chunk * 128, live & (chunk * 128 + k < inputs)[:, None], 0.0)
        weights = unpack_chunk(first, second, scaling, UNPACK, ADJACENT).to(
            right.dtype, bitcast=True
        )
        part = settled(tl.dot(weights, right, part))
        chunk += segments
        if sums is None:
            ends = chunk >= chunks
            chunk = tl.where(ends, (chunk & (segments - 1)) + 1, chunk)
            if ends:
                total += part
                part = tl.zeros_like(part)

    places = m.to(tl.int64)[None, :] * outputs + n[:, None]
    wanted = live & (n < outputs)[:, None]
    if sums is None:
        _finish(total, bias, y + places, n, outputs, wanted)
    else:
        tl.store(sums + segment * rows * outputs + places, part, wanted)
        tl.debug_barrier()  # one thread announces the stores of all
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == segments - 1:
            together: tl.constexpr = 128 // ROWS  # as many loads in flight as registers allow
            for base in range(0, segments, together):
                for index in tl.static_range(together):
                    source = sums + (base + index) * rows * outputs + places
                    stored = wanted & (base + index + tl.zeros_like(n)[:, None] < segments)
                    total += tl.load(source, stored, 0.0, cache_modifier=".cg")
            _finish(total, bias, y + places, n, outputs, wanted)
            tl.store(arrivals + tile, 0)


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    n: tl.tensor,
    outputs: tl.tensor,
    wanted: tl.tensor,
) -> None:
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[:, None]
    tl.store(targets, total, wanted)


@triton.jit
def _gather_kernel(
    x: tl.tensor,
    order: tl.tensor,
    y: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order + columns, columns < width, -1)
    await_inputs()
    values = tl.load(x + row * inputs + sources, sources >= 0, 0.0)
    tl.store(y + row * width + columns, values, columns < width)


_FEW_TOKENS_TILE = Tile(FEW_TOKENS, 64, CHUNK, 4, 4)
_SOME_TOKENS_TILE = Tile(64, 64, CHUNK, 3, 4)
_MANY_TOKENS_TILE = Tile(128, 128, CHUNK, 3, 8)


def adjacent_inputs(chip: Chip) -> int:
    """How many neighbouring inputs a thread gives the tensor cores: wgmma's, or mma's."""
    return 2 if chip.hopper else 4


def pack_runs(runs: Runs, kind: Kind, dtype: torch.dtype, chip: Chip) -> tuple[Tensor, Tensor]:
    """The cells as [chunk, word, output, cell], and their factors as [chunk, output, run]."""
    outputs, chunks = len(runs.codes), runs.codes.shape[1] // CHUNK
    by_thread = runs.codes.view(outputs, chunks, -1, 4, adjacent_inputs(chip)).transpose(2, 3)
    cells = unpack.pack_cells(kind, by_thread.reshape(outputs, chunks, 16, 8))
    factors = torch.stack([runs.scales, unpack.offsets(kind, runs.zeros, dtype)], 2)
    factors = factors.to(dtype).view(torch.int32).view(outputs, chunks, -1)
    return cells.permute(1, 3, 0, 2).contiguous(), factors.transpose(0, 1).contiguous()


class PackedMatmul:
    def __init__(
        self, matrix: Quantized, bias: Tensor | None, dtype: torch.dtype, chip: Chip
    ) -> None:
        self.outputs, self.inputs = matrix.codes.shape
        self.kind, self.bias, self._chip = matrix.kind, bias, chip
        self.unpack_ptx = unpack.ptx(matrix.kind, dtype)

        padded_outputs = (
            triton.cdiv(self.outputs, _MANY_TOKENS_TILE.outputs) * _MANY_TOKENS_TILE.outputs
        )
        runs = in_runs(matrix.padded(padded_outputs), CHUNK)
        self.cells, self.factors = pack_runs(runs, matrix.kind, dtype, chip)
        self._order = None if runs.order is None else runs.order.int()

        self.segments = _count_segments(self.outputs, len(self.cells), chip)
        self.arrivals = self.cells.new_zeros(WARPS_PER_SM * chip.sm_count)  # zero between calls
        self.bytes = self.cells.nbytes + self.factors.nbytes

    def variant(self, rows: int) -> Hashable:
        """Calls that agree in this run the same compiled kernels."""
        shape = self.outputs, self.inputs, self.factors.shape, self.unpack_ptx
        return shape, self.bias is None, self._order is None, self._plan(rows)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.in_order(x)
        (rows, inputs), (chunks, words, padded_outputs, _) = x.shape, self.cells.shape
        tile, segments = self._plan(rows)
        y = x.new_empty(rows, self.outputs)
        sums = y.new_empty(segments, *y.shape, dtype=torch.float32) if segments > 1 else None
        launch(
            _packed_kernel,
            (self._tiles(rows, tile), segments),
            x,
            self.cells,
            self.factors,
            self.bias,
            y,
            sums,
            self.arrivals,
            rows,
            self.outputs,
            inputs,
            padded_outputs,
            chunks,
            self.segments,
            UNPACK=self.unpack_ptx,
            WORDS=words,
            RUNS=self.factors.shape[2],
            ADJACENT=adjacent_inputs(self._chip),
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            num_stages=tile.stages,
            num_warps=tile.warps,
        )
        return y

    def in_order(self, x: Tensor) -> Tensor:
        """With its columns where the packed matrix has them."""
        return x if self._order is None else _gather(x, self._order)

    def _plan(self, rows: int) -> tuple[Tile, int]:
        """The tile, and how many programs share each one."""
        segments = self.segments
        if rows <= FEW_TOKENS:
            # With a fourth stage of 8-bit cells, fewer programs would fit on an SM.
            return replace(_FEW_TOKENS_TILE, stages=4 if self.cells.shape[1] == 1 else 3), segments
        if self._tiles(rows, _SOME_TOKENS_TILE) < self._chip.sm_count * 3 // 2:
            return _SOME_TOKENS_TILE, segments
        fills = rows > 64 and self._tiles(rows, _MANY_TOKENS_TILE) >= self._chip.sm_count * 3 // 4
        return _MANY_TOKENS_TILE if fills and self._chip.hopper else _SOME_TOKENS_TILE, 1

    def _tiles(self, rows: int, tile: Tile) -> int:
        return -(-rows // tile.rows) * -(-self.outputs // tile.outputs)


def _count_segments(outputs: int, chunks: int, chip: Chip) -> int:
    """The lowest power of two that keeps each warp scheduler of an SM equally busy."""
    segments, warps = 1, triton.cdiv(outputs, WARP_LINES * chip.sm_count)
    most = min(WARPS_PER_SM // warps, chunks // _SEGMENT_CHUNKS, _MAX_SEGMENTS)
    while 2 * segments <= most and (warps < _ENOUGH_WARPS or warps % _WARP_SCHEDULERS):
        segments, warps = 2 * segments, 2 * warps
    return segments


def _gather(x: Tensor, order: Tensor) -> Tensor:
    y, block = x.new_empty(len(x), len(order)), 512
    launch(
        _gather_kernel,
        (len(x), triton.cdiv(len(order), block)),
        x,
        order,
        y,
        x.shape[1],
        len(order),
        block,
    )
    return y
