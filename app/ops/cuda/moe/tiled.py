"""Packed experts under load on Hopper. The sums are those of `GroupedMatmul`.

This file lays out the work for `matmul/grouped_packed.cu`.
"""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from ...experts import SWIGLU_ALPHA, SWIGLU_LIMIT
from ...findings import remembered
from ..chip import Chip
from ..matmul.builds import Build, Tiling, compile_all, load
from ..matmul.packed import CHUNK
from .grouped import GroupedMatmul
from .routing import COUNT_STRIDE, Routes

# By the most pairs for each expert that they serve, on average.
TILINGS = {48: Tiling(64, 4), inf: Tiling(128, 3)}
_MOST_EXPERTS = 992  # whose loads fit in shared memory
# The limit, slope and shift that make the kernel's SwiGLU each activation.
_SWIGLUS = {
    None: (0.0, 0.0, 0.0),
    "silu": (inf, 1.0, -0.0),
    "clamped_swiglu": (SWIGLU_LIMIT, SWIGLU_ALPHA, 1.0),
}


class TiledExperts:
    def __init__(self, matmul: GroupedMatmul, dtype: torch.dtype, chip: Chip) -> None:
        assert matmul.unpack
        self._matmul, self._sm_count = matmul, chip.sm_count
        self._builds = {
            most: Build("grouped_packed", tiling, dtype, matmul.unpack, matmul.words, matmul.runs)
            for most, tiling in TILINGS.items()
        }
        swiglu = torch.tensor(_SWIGLUS[matmul.activation], dtype=torch.float32)
        self._swiglu = swiglu.view(torch.int32).tolist()
        compile_all(self._builds.values())
        for build in self._builds.values():
            load(build)

    @staticmethod
    def takes(matmul: GroupedMatmul) -> bool:
        whole = matmul.inputs % 8 == 0 and matmul.width % (8 if matmul.activation else 16) == 0
        plain = matmul.is_packed and matmul.order is None and matmul.activation in _SWIGLUS
        return whole and plain and matmul.experts <= _MOST_EXPERTS

    def matches(self, trial: Callable[[], tuple[Tensor, Routes, Tensor]]) -> bool:
        """Whether every tiling has the bits of the result that `trial` gives with its operands."""

        def compare() -> list[bool]:
            x, routes, wanted = trial()
            return [self._run(build, x, routes).equal(wanted) for build in self._builds.values()]

        matmul = self._matmul
        key = matmul.shape, matmul.inputs, matmul.width, matmul.activation, matmul.bias is None
        return all(remembered(f"tiled experts {key}", compare))

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        pairs = routes.weights.numel() / self._matmul.experts
        return self._run(self._builds[min(most for most in TILINGS if pairs <= most)], x, routes)

    def _run(self, build: Build, x: Tensor, routes: Routes) -> Tensor:
        matmul, (tokens, top_k) = self._matmul, routes.weights.shape
        y, gated = x.new_empty(tokens * top_k, matmul.width), matmul.activation is not None
        routing = matmul.experts, COUNT_STRIDE.value, tokens, top_k if gated else 1
        sizes = matmul.height, matmul.depth // CHUNK, x.shape[1], matmul.width
        load(build)(
            self._sm_count,
            128 * (build.tiling.warp_groups + 1),
            build.ring_bytes + 8 * (matmul.experts + 32),
            *(x, matmul.weight, matmul.factors, matmul.bias, y, routes.counts, routes.pairs),
            [*routing, *sizes, gated, build.stages, *self._swiglu],
        )
        return y
