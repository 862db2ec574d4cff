"""Matmuls of a few rows on Hopper, which start to read their weights before their inputs exist.

The sums are those of `dense_matmul` and `PackedMatmul`. This file lays out the work for
`streamed.cu` and `streamed_packed.cu`.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from triton import cdiv

from ...base import Activation
from ..chip import Chip
from ..elementwise import activate
from ..nvrtc import Kernel, load_kernels
from .operands import GROUP, PANEL, in_chunks, in_groups, macros
from .packed import CHUNK, WARP_LINES, WARPS_PER_SM, PackedMatmul

# A line is a row of the weight, so one output. A chunk is a run of inputs.
_CHUNK, _LINE_BYTES, _MOST_LINES, _THREADS = PANEL, 128, 64, 160
_STAGE_BYTES = 20 * 1024
# Over half of an SM's, or two programs might share one while another stood idle.
_RING_BYTES, _LEAST_PACKED_BYTES = 150 * 1024, 116 * 1024
_MOST_BYTES = 226 * 1024  # two stages of 8-bit cells and 16 rows can outgrow the ring
_TILE_ROWS, _STAGE_CHUNKS = (8, 16), (2, 4, 8)  # the variants that are compiled
# Unpacking takes about as long as reading, and cannot begin until x has followed these weights in.
_HEAD_START_WEIGHTS = 2**16


class StreamedMatmuls:
    def __init__(self, chip: Chip, dtype: torch.dtype) -> None:
        self._sm_count, self._dtype = chip.sm_count, dtype
        self._kernels = _kernels(dtype)
        self._tables: dict[Activation, Tensor] = {}

    @staticmethod
    def takes(weight: Tensor) -> bool:
        return weight.shape[1] % _CHUNK == 0

    @staticmethod
    def takes_packed(matrix: PackedMatmul) -> bool:
        return matrix.inputs % _CHUNK == 0 and matrix.outputs % (2 * GROUP) == 0

    def tabulate(self, activation: Activation, device: torch.device) -> None:
        """A second formula, through another compiler, could differ in its last bit."""
        values = torch.arange(2**16, device=device).to(torch.int16).view(self._dtype).float()
        self._tables[activation] = activate(values[None], activation, gated=False)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        (rows, inputs), parts = x.shape, 1 + gated
        lines, programs = self._share_out(len(weight), inputs)
        chunk_bytes = (lines + rows) * _LINE_BYTES
        chunks = max(
            (n for n in _STAGE_CHUNKS if n * chunk_bytes <= _STAGE_BYTES), default=_STAGE_CHUNKS[0]
        )
        stage_bytes, steps = cdiv(chunks * chunk_bytes, 1024) * 1024, cdiv(inputs, chunks * _CHUNK)
        # For the barriers, and for the tensor cores, which read past a short tile.
        spare = max(_MOST_LINES - lines, _TILE_ROWS[-1]) * _LINE_BYTES
        needed = steps * cdiv(len(weight), lines * programs)
        stages = min((_RING_BYTES - spare) // stage_bytes, max(needed, 2))
        y = x.new_empty(rows, len(weight) // parts)
        ring = stages, min(stages, steps), stage_bytes, chunks * chunk_bytes
        self._kernels[_TILE_ROWS[rows > _TILE_ROWS[0]], chunks](
            *(programs, _THREADS, stages * stage_bytes + spare),
            in_chunks(x, 1, rows, chunks),
            in_chunks(weight, parts, lines, chunks),
            *(bias, self._tables[activation] if activation else None, y),
            [*y.shape, gated, lines, chunks, steps, *ring, chunks * lines * _LINE_BYTES],
        )
        return y

    def packed(
        self,
        x: Tensor,
        matrix: PackedMatmul,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        rows, parts, segments, outputs = len(x), 1 + gated, matrix.segments, matrix.outputs
        (depth, words, _, _), runs = matrix.cells.shape, matrix.factors.shape[2]
        waves = cdiv(outputs, WARPS_PER_SM // segments * WARP_LINES * self._sm_count)
        lines = cdiv(outputs, WARP_LINES * waves * self._sm_count) * WARP_LINES
        chunks, steps = segments * CHUNK // _CHUNK, cdiv(depth, segments)
        weights = segments * lines * CHUNK  # in a stage
        cell_bytes = weights * words // 2
        filled_bytes = cell_bytes + chunks * rows * _LINE_BYTES + segments * lines * runs * 4
        stage_bytes = cdiv(filled_bytes, 1024) * 1024
        spare = 1024 + segments * rows * lines * 4  # for the barriers and the segments' sums
        stages = min(max((_RING_BYTES - spare) // stage_bytes, 2), steps)
        head_start = min(max(round(_HEAD_START_WEIGHTS / weights), 1), stages)
        ring = stages, head_start, stage_bytes, filled_bytes
        x, y = matrix.in_order(x), x.new_empty(rows, outputs // parts)
        _packed_kernels(self._dtype, matrix.unpack_ptx, words, runs)[rows > _TILE_ROWS[0]](
            cdiv(outputs, lines),
            32 * (segments * lines // WARP_LINES + 1),
            max(stages * stage_bytes + spare, _LEAST_PACKED_BYTES),
            in_chunks(x, 1, rows, chunks),
            in_groups(matrix.cells.flatten(0, 1)[:, :outputs], parts, lines, segments * words),
            in_groups(matrix.factors[:, :outputs], parts, lines, segments),
            *(matrix.bias, self._tables[activation] if activation else None, y),
            [*y.shape, gated, lines, chunks, steps, *ring, cell_bytes],
        )
        return y

    def _share_out(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The lines of a tile, and the programs, which each take the same number of tiles."""
        rounds = cdiv(outputs, _MOST_LINES * self._sm_count)
        fair = cdiv(outputs, 8 * rounds * self._sm_count) * 8
        # A matmul that fits in fewer SMs leaves the rest to the next one's head start.
        held_whole = _RING_BYTES // (2 * inputs) // 8 * 8
        lines = max(fair, min(held_whole, _MOST_LINES))
        return lines, cdiv(outputs, lines * rounds)


@cache
def _kernels(dtype: torch.dtype) -> dict[tuple[int, int], Kernel]:
    variants = [(rows, chunks) for rows in _TILE_ROWS for chunks in _STAGE_CHUNKS]
    names = [f"streamed_matmul<{rows}, {chunks}>" for rows, chunks in variants]
    return dict(zip(variants, _load("streamed.cu", names, macros(dtype)), strict=True))


@cache
def _packed_kernels(dtype: torch.dtype, ptx: str, words: int, runs: int) -> list[Kernel]:
    names = [f"streamed_packed_matmul<{rows}, {words}, {runs}>" for rows in _TILE_ROWS]
    return _load("streamed_packed.cu", names, macros(dtype, ptx))


def _load(file: str, names: list[str], strings: dict[str, str]) -> list[Kernel]:
    return load_kernels(Path(__file__).with_name(file), names, strings, _MOST_BYTES)
