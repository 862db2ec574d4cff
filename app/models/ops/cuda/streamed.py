"""Products of a few rows on Hopper, which start to read their weights before their inputs exist.

The sums are those of `one_pass_product`. This file lays out the work for `streamed.cu`.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ..base import Activation
from .chip import Chip
from .elementwise import activate
from .nvrtc import Kernel, load_kernels, tensor_map

_CHUNK, _LINE_BYTES, _MOST_LINES, _THREADS = 64, 128, 64, 160
_STAGE_BYTES = 20 * 1024
# Over half of a processor's, or two programs might share one while another stood idle.
_RING_BYTES = 150 * 1024
_HEIGHTS, _DEPTHS = (8, 16), (2, 4, 8)  # the kernel's rows, and its chunks in a stage


class StreamedProducts:
    def __init__(self, chip: Chip, dtype: torch.dtype) -> None:
        self._processors, self._dtype = chip.processors, dtype
        self._kernels = _kernels(dtype)
        self._tables: dict[Activation, Tensor] = {}

    @staticmethod
    def takes(weight: Tensor) -> bool:
        return weight.shape[1] % _CHUNK == 0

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
        chunks = max((n for n in _DEPTHS if n * chunk_bytes <= _STAGE_BYTES), default=_DEPTHS[0])
        stage_bytes, steps = cdiv(chunks * chunk_bytes, 1024) * 1024, cdiv(inputs, chunks * _CHUNK)
        # For the barriers, and for the tensor cores, which read past a short tile.
        spare = max(_MOST_LINES - lines, _HEIGHTS[-1]) * _LINE_BYTES
        needed = steps * cdiv(len(weight), lines * programs)
        stages = min((_RING_BYTES - spare) // stage_bytes, max(needed, 2))
        y = x.new_empty(rows, len(weight) // parts)
        self._kernels[_HEIGHTS[rows > _HEIGHTS[0]], chunks](
            *(programs, _THREADS, stages * stage_bytes + spare),
            _in_chunks(x, 1, rows, chunks),
            _in_chunks(weight, parts, lines, chunks),
            *(bias, self._tables[activation] if activation else None, y),
            [*y.shape, gated, lines, chunks, steps, stages, stage_bytes],
        )
        return y

    def _share_out(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The lines of a tile, and the programs, which each take the same number of tiles."""
        rounds = cdiv(outputs, _MOST_LINES * self._processors)
        fair = cdiv(outputs, 8 * rounds * self._processors) * 8
        # A product that fits in fewer processors leaves the rest to the next one's head start.
        held_whole = _RING_BYTES // (2 * inputs) // 8 * 8
        lines = max(fair, min(held_whole, _MOST_LINES))
        return lines, cdiv(outputs, lines * rounds)


@cache
def _kernels(dtype: torch.dtype) -> dict[tuple[int, int], Kernel]:
    variants = [(rows, chunks) for rows in _HEIGHTS for chunks in _DEPTHS]
    names = [f"streamed_product<{rows}, {chunks}>" for rows, chunks in variants]
    define = '-DTYPE="bf16"' if dtype == torch.bfloat16 else '-DTYPE="f16"'
    kernels = load_kernels(Path(__file__).with_suffix(".cu"), names, define, _RING_BYTES)
    return dict(zip(variants, kernels, strict=True))


def _in_chunks(matrix: Tensor, parts: int, lines: int, chunks: int) -> Any:
    """One copy brings several chunks of a tile, with the lines of the parts in turn."""
    view = matrix.view(parts, len(matrix) // parts, -1, _CHUNK).permute(2, 1, 0, 3)
    return tensor_map(view, [chunks, lines // parts, parts, _CHUNK])
