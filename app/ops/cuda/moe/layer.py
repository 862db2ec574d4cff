"""The experts of one layer: chooses the tiles, and sums each token's pairs in order of rank."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...experts import ExpertActivation, ExpertMatrices, Router
from ..chip import Chip
from ..launch import admit_next, await_inputs, launch
from ..matmul.dense import Tile
from .grouped import GroupedMatmul
from .routing import Routes, route, router_rows

if TYPE_CHECKING:
    from .tiled import TiledExperts

log = logging.getLogger(__name__)

_TILED_LOAD = 24  # pairs for each expert, on average, from which `TiledExperts` takes over
_TRIAL_TOKENS = 256


@dataclass(frozen=True)
class Tiles:
    load: float  # they serve up to this many pairs for each expert, on average
    gate_up: Tile
    down: Tile


# The fastest on an H200, by scripts/bench_expert_tiles.py. Where a taller tile costs no more, it is
# chosen, since it suffers less when a few experts take most tokens.
DENSE_TILES = (
    Tiles(2, Tile(16, 64, 128, 3, 4), Tile(16, 128, 128, 3, 4)),
    Tiles(12, Tile(32, 64, 128, 3, 4), Tile(32, 128, 64, 4, 4)),
    Tiles(48, Tile(64, 128, 64, 3, 4), Tile(64, 128, 64, 4, 4)),
    Tiles(float("inf"), Tile(128, 128, 64, 3, 8), Tile(128, 128, 64, 3, 8)),
)
PACKED_TILES = (
    Tiles(8, Tile(16, 64, 128, 5, 4), Tile(16, 64, 128, 5, 4)),
    Tiles(24, Tile(32, 128, 128, 3, 4), Tile(32, 128, 128, 3, 4)),
    Tiles(512, Tile(64, 128, 128, 3, 8), Tile(64, 128, 128, 3, 8)),
    Tiles(float("inf"), Tile(128, 64, 128, 3, 4), Tile(128, 64, 128, 3, 4)),
)


@triton.jit
def _sum_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    admit_next(True)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    await_inputs()
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        values = tl.load(outputs + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total = tl.fma(values, tl.load(weights + pair), total)
    tl.store(y + token * WIDTH + columns, total, columns < WIDTH)


class ExpertLayer:
    def __init__(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
        dtype: torch.dtype,
        chip: Chip,
    ) -> None:
        self._router, self._chip, self.inputs = router, chip, router.weight.shape[1]
        self._gate_up = GroupedMatmul(gate_up, activation, dtype, chip)
        self._down = GroupedMatmul(down, None, dtype, chip)
        self.bytes = self._gate_up.bytes + self._down.bytes
        self._dtype, self.tiled = dtype, dict[GroupedMatmul, "TiledExperts"]()

    def prepare(self) -> None:
        """Take up the kernel for packed experts on Hopper, where it gives the same bits."""
        for matmul in self._gate_up, self._down:
            if not (self._chip.hopper and matmul.is_packed):
                continue
            try:
                from .tiled import TiledExperts

                tiled = TiledExperts.takes(matmul) and TiledExperts(matmul, self._dtype, self._chip)
            except (ImportError, RuntimeError) as error:  # the dense matmuls have warned of this
                log.debug("No NVRTC for the experts: %s", error)
                return
            if tiled and tiled.matches(partial(self._trial, matmul)):
                self.tiled[matmul] = tiled

    def _trial(self, matmul: GroupedMatmul) -> tuple[Tensor, Routes, Tensor]:
        new, first = self._router.weight.new_empty, matmul is self._gate_up
        x = new(_TRIAL_TOKENS, self.inputs, dtype=self._dtype).normal_()
        routes = route(x, self._router, None)
        x = x.new_empty(len(x) if first else routes.weights.numel(), matmul.inputs).normal_()
        return x, routes, matmul(x, routes, self._tiles(_TRIAL_TOKENS)[not first])

    def variant(self, tokens: int) -> Hashable:
        """Calls that agree in this run the same compiled kernels."""
        return self._gate_up.shape, self._down.shape, self._tiles(tokens), router_rows(tokens)

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        x, (up_tile, down_tile) = x.contiguous(), self._tiles(len(x))
        routes = route(x, self._router, slots)
        features = self._multiply(self._gate_up, x, routes, up_tile)
        outputs = self._multiply(self._down, features, routes, down_tile)
        y, top_k, block = x.new_empty(len(x), outputs.shape[1]), routes.weights.shape[1], 1024
        grid = (len(x) * triton.cdiv(y.shape[1], block),)
        launch(_sum_kernel, grid, outputs, routes.weights, y, top_k, y.shape[1], block)
        return y

    def _multiply(self, matmul: GroupedMatmul, x: Tensor, routes: Routes, tile: Tile) -> Tensor:
        if matmul in self.tiled and routes.weights.numel() >= _TILED_LOAD * matmul.experts:
            return self.tiled[matmul](x, routes)
        return matmul(x, routes, tile)

    def _tiles(self, tokens: int) -> tuple[Tile, Tile]:
        load = tokens * self._router.routing.top_k / len(self._router.weight)
        gate_up, down = (
            next(tiles for tiles in self._choices(matmul) if load <= tiles.load)
            for matmul in (self._gate_up, self._down)
        )
        return gate_up.gate_up, down.down

    def _choices(self, matmul: GroupedMatmul) -> tuple[Tiles, ...]:
        return PACKED_TILES if matmul.is_packed else DENSE_TILES
