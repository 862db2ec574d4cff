"""Matmuls of many tokens with packed weights on Hopper. The sums are those of `PackedMatmul`.

This file chooses a tiling for each token count, and lays out the work for `tiled_packed.cu`.
"""

from collections.abc import Sequence
from itertools import compress
from math import ceil, inf

import torch
from torch import Tensor

from ...base import Activation
from ...quantized import Kind
from ..chip import Chip
from ..elementwise import activate
from .builds import Build, Tiling, load
from .operands import in_chunks, in_groups
from .packed import CHUNK, PackedMatmul

_BAND_TILES = 12
TILINGS = (
    *(Tiling(tokens, 2) for tokens in (32, 64, 96, 128, 160, 192)),
    *(Tiling(tokens, 4) for tokens in (32, 64)),
    *(Tiling(tokens, groups, split=True) for tokens in (32, 64) for groups in (3, 4)),
    Tiling(128, 2, split=True),
)
# In cycles of an SM: to unpack 16 inputs of 64 outputs, and for the programs of a tile to meet.
_UNPACKING: dict[Kind, int] = {"int4": 24, "int8": 30, "fp8": 36, "mxfp4": 30, "nf4": 48, "fp4": 48}
_MEETING = 6000
_BYTES_PER_CYCLE = 45  # from the L2 cache to an SM


class TiledMatmuls:
    """For all matrices that are like `matrix`, with the tilings that `token_counts` need."""

    def __init__(
        self,
        matrix: PackedMatmul,
        token_counts: Sequence[int],
        chip: Chip,
        dtype: torch.dtype,
    ) -> None:
        self._like, self._sm_count, self._dtype = matrix, chip.sm_count, dtype
        self._chosen = {tokens: self._best(TILINGS, tokens) for tokens in token_counts}
        # Each tiling, with the fewest tokens for which it is chosen.
        self.samples = {t: n for n, t in sorted(self._chosen.items(), reverse=True) if t}

    def builds(self) -> list[Build]:
        return list(map(self._build, self.samples))

    def keep(self, matches: Sequence[int]) -> None:
        """Drop the tilings whose samples did not match the definition, and load the rest."""
        self.samples, self._chosen = dict(compress(self.samples.items(), matches)), {}
        for build in self.builds():
            load(build)

    def takes(self, tokens: int) -> bool:
        return self._tiling(tokens) is not None

    def __call__(
        self,
        x: Tensor,
        matrix: PackedMatmul,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        if activation and (activation, gated) != ("silu", True):
            return activate(self(x, matrix), activation, gated)
        tokens, outputs, parts = len(x), matrix.outputs, 1 + gated
        tiling = self._tiling(tokens)
        assert tiling
        build, tile_tokens = self._build(tiling), min(tokens, tiling.tokens)
        token_tiles, output_tiles = ceil(tokens / tiling.tokens), ceil(outputs / tiling.outputs)
        band = ceil(token_tiles / ceil(token_tiles / _BAND_TILES))
        programs, sums = min(self._jobs(tiling, tokens), self._sm_count), None
        if tiling.split:
            sums = x.new_empty(programs, tiling.outputs, tiling.tokens, dtype=torch.float32)
        x, y = matrix.in_order(x), x.new_empty(tokens, outputs // parts)
        tiles = tile_tokens, token_tiles, output_tiles, band
        load(build)(
            *(programs, _threads(tiling), build.ring_bytes),
            in_chunks(x, 1, tile_tokens, 1),
            in_groups(matrix.cells.flatten(0, 1)[:, :outputs], parts, tiling.outputs, build.words),
            in_groups(matrix.factors[:, :outputs], parts, tiling.outputs, 1),
            *(matrix.bias, y, sums, matrix.arrivals),
            [*y.shape, gated, *tiles, len(matrix.cells), matrix.segments, build.stages],
        )
        return y

    def _tiling(self, tokens: int) -> Tiling | None:
        if tokens not in self._chosen:
            self._chosen[tokens] = self._best(list(self.samples), tokens)
        return self._chosen[tokens]

    def _best(self, tilings: Sequence[Tiling], tokens: int) -> Tiling | None:
        costs = {tiling: self._cycles(tiling, tokens) for tiling in tilings}
        return min((t for t in tilings if costs[t] < inf), key=costs.__getitem__, default=None)

    def _cycles(self, tiling: Tiling, tokens: int) -> float:
        """An estimate: a chunk takes as long as its arithmetic or its copies, whichever is more."""
        matrix, groups = self._like, tiling.warp_groups
        waves, chunks = ceil(self._jobs(tiling, tokens) / self._sm_count), len(matrix.cells)
        multiplying = groups * CHUNK // 16 * max(tiling.tokens / 2, _UNPACKING[matrix.kind])
        chunk = 100 + max(multiplying, self._build(tiling).stage_bytes / _BYTES_PER_CYCLE)
        if not tiling.split:
            return waves * (chunks * chunk + 6 * groups * tiling.tokens)
        if waves > 1 or matrix.segments == 1:
            return inf
        return ceil(chunks / matrix.segments) * chunk + _MEETING + 6 * groups * tiling.tokens

    def _jobs(self, tiling: Tiling, tokens: int) -> int:
        tiles = ceil(tokens / tiling.tokens) * ceil(self._like.outputs / tiling.outputs)
        return tiles * self._like.segments if tiling.split else tiles

    def _build(self, tiling: Tiling) -> Build:
        words, runs = self._like.cells.shape[1], self._like.factors.shape[2]
        return Build("tiled_packed", tiling, self._dtype, self._like.unpack_ptx, words, runs)


def _threads(tiling: Tiling) -> int:
    """As `THREADS` in tiled_packed.cu."""
    held = tiling.tokens // (2 if tiling.split else 1)
    return 128 * tiling.warp_groups + (128 if held > 32 * (5 - tiling.warp_groups) else 64)
