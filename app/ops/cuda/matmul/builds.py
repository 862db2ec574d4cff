"""The kernels that are built on `tile.cuh`: one for each tiling and format of weights."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path

import torch

from ..nvrtc import Kernel, compile_cached, load_kernels
from .operands import macros, wgmma
from .packed import CHUNK

# The rest of an SM's shared memory lets the kernels before and after overlap with this one.
_STAGES_BYTES, _BARRIER_BYTES, _MOST_BYTES = 218 * 1024, 1024, 227 * 1024


@dataclass(frozen=True)
class Tiling:
    tokens: int
    warp_groups: int
    split: bool = False  # a program sums one segment, and they all run at once

    @property
    def outputs(self) -> int:
        return 64 * self.warp_groups


@dataclass(frozen=True)
class Build:
    name: str  # of the source file
    tiling: Tiling
    dtype: torch.dtype
    unpack_ptx: str
    words: int  # of a cell
    runs: int  # in a chunk

    @property
    def stage_bytes(self) -> int:
        weights = self.tiling.outputs * (self.words * CHUNK // 2 + self.runs * 4)
        return ceil((self.tiling.tokens * CHUNK * 2 + weights) / 1024) * 1024

    @property
    def stages(self) -> int:
        return _STAGES_BYTES // self.stage_bytes

    @property
    def ring_bytes(self) -> int:
        return _BARRIER_BYTES + self.stages * self.stage_bytes


def compile_all(builds: Iterable[Build]) -> None:
    """Side by side, into the cache on disk."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(_compile, set(builds)))


@cache
def _compile(build: Build) -> None:
    compile_cached(*_recipe(build))


@cache
def load(build: Build) -> Kernel:
    """Call it at start-up, since a graph could not record the loading."""
    return load_kernels(*_recipe(build), _MOST_BYTES)[0]


def _recipe(build: Build) -> tuple[Path, list[str], dict[str, str]]:
    tiling, strings = build.tiling, macros(build.dtype, build.unpack_ptx)
    strings |= wgmma(tiling.tokens, build.dtype)
    sizes = tiling.tokens, tiling.warp_groups, int(tiling.split), build.words, build.runs
    arguments = ", ".join(map(str, sizes))
    source = Path(__file__).with_name(f"{build.name}.cu")
    return source, [f"{build.name}_matmul<Tiling<{arguments}>>"], strings
