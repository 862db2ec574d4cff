"""A gated MLP's first matmul and its activation, for many tokens on Hopper.

The sums are those of `dense_matmul`. This file lays out the work for `gated.cu`.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ...base import Activation
from ..chip import Chip
from ..nvrtc import Kernel, compile_cached, load_kernels, tensor_map
from .operands import PANEL, macros, wgmma

_ROWS, _THREADS, _PIECES, _LINE_BYTES = 128, 384, 8, 128  # as in gated.cu
_LINES = 256, 224, 192  # of a tile; the first is the fastest
_STAGES_BYTES, _BARRIER_BYTES = 220 * 1024, 1024
_CACHED_BYTES = 2**24  # of x or y, that the L2 cache holds while the weights pass through it
_LEAST_USE = 0.84  # of the tensor cores; below it, cuBLASLt's choice of tiles gains more


class _Layout(NamedTuple):
    lines: int
    shares_lines: bool
    down: int
    across: int


class GatedMatmul:
    """For all weights of one shape, with no bias."""

    def __init__(
        self, shape: torch.Size, activation: Activation, chip: Chip, dtype: torch.dtype
    ) -> None:
        self._outputs, self._inputs = shape
        self._activation, self._pairs, self._dtype = activation, chip.sm_count // 2, dtype

    @staticmethod
    def suits(shape: torch.Size, activation: Activation) -> bool:
        outputs, inputs = shape
        fits = outputs >= _LINES[0] and outputs % 32 == 0
        fits &= inputs >= _PIECES * PANEL and inputs % PANEL == 0
        return fits and activation in ("silu", "gelu_tanh")

    def takes(self, tokens: int) -> bool:
        room = self._busiest_lines(self._layout(tokens)) * self._pairs * 2 * _ROWS
        return tokens * self._outputs >= _LEAST_USE * room

    def samples(self, token_counts: Iterable[int]) -> list[int]:
        """The fewest tokens for each kind of layout that these counts need."""
        counts = sorted(filter(self.takes, token_counts), reverse=True)
        return list({self._layout(tokens)[:2]: tokens for tokens in counts}.values())

    def precompile(self, token_counts: Iterable[int], pool: Executor) -> None:
        """Into the cache on disk."""
        for lines in {self._layout(tokens).lines for tokens in token_counts}:
            pool.submit(compile_cached, *_recipe(lines, self._activation, self._dtype))

    def load(self, tokens: int) -> Kernel:
        """Call it at start-up, since a graph could not record the loading."""
        return _kernel(self._layout(tokens).lines, self._activation, self._dtype)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        lines, shares_lines, down, across = self._layout(len(x))
        y, stage_bytes = x.new_empty(len(x), self._outputs // 2), (_ROWS + lines) * _LINE_BYTES
        band, stages = cdiv(down, cdiv(x.nbytes, _CACHED_BYTES)), _STAGES_BYTES // stage_bytes
        steps, is_large = self._inputs // PANEL, y.nbytes > _CACHED_BYTES
        self.load(len(x))(
            *(2 * min(down * across, self._pairs), _THREADS, _BARRIER_BYTES + stages * stage_bytes),
            tensor_map(x, [_ROWS // 2, PANEL], swizzled=True),
            tensor_map(weight, [lines // 2, PANEL], swizzled=True),
            y,
            [*y.shape, shares_lines, down, across, band, steps, stages, is_large],
        )
        return y

    def _layout(self, tokens: int) -> _Layout:
        down, odd = divmod(cdiv(tokens, _ROWS), 2)
        layouts = (
            _Layout(lines, False, 2 * down + 1, cdiv(self._outputs, 2 * lines))
            if odd
            else _Layout(lines, True, down, cdiv(self._outputs, lines))
            for lines in _LINES
        )
        # A narrower tile reads more for each sum.
        return min(
            layouts, key=lambda layout: self._busiest_lines(layout) * (1 + 64 / layout.lines)
        )

    def _busiest_lines(self, layout: _Layout) -> int:
        """How many the busiest program multiplies."""
        return -(-layout.down * layout.across // self._pairs) * layout.lines


@cache
def _kernel(lines: int, activation: Activation, dtype: torch.dtype) -> Kernel:
    return load_kernels(*_recipe(lines, activation, dtype), _BARRIER_BYTES + _STAGES_BYTES)[0]


def _recipe(
    lines: int, activation: Activation, dtype: torch.dtype
) -> tuple[Path, list[str], dict[str, str]]:
    name = f"gated_matmul<Tiling<{lines}, {activation}>>"
    return Path(__file__).with_name("gated.cu"), [name], macros(dtype) | wgmma(lines, dtype)
