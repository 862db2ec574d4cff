"""A matmul computed in tiles with a fixed number of rows, so that its bits ignore the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 16
PACKED_TILES = (1, 2, 4, 8, 16, 32, 128)

_tiles_by_shape: dict[tuple[torch.Size, bool, bool], tuple[int, ...]] = {}


class TiledLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, lasting: bool = True) -> None:
        self._weight, self._bias = weight, bias
        self._tiles: tuple[int, ...] = (TILE,)
        on_cpu = weight.is_cpu and weight.dtype == torch.float32
        self._onednn = on_cpu and torch.backends.mkldnn.is_available()
        if self._onednn:
            if lasting:  # oneDNN's packed layout is twice as fast on a few rows
                self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_TILES[-1])
            shape = weight.shape, bias is None, lasting
            if shape not in _tiles_by_shape:
                _tiles_by_shape[shape] = self._tiles_that_agree(weight.shape[1])
            self._tiles = _tiles_by_shape[shape]

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) <= self._tiles[-1]:
            return self._padded_matmul(x)
        return torch.cat([self._padded_matmul(part) for part in x.split(self._tiles[-1])])

    def _padded_matmul(self, x: Tensor) -> Tensor:
        padding = next(tile for tile in self._tiles if tile >= len(x)) - len(x)
        if not padding:
            return self._matmul(x.contiguous())
        return self._matmul(F.pad(x, (0, 0, 0, padding)))[: len(x)]

    def _matmul(self, x: Tensor) -> Tensor:
        if not self._onednn:
            return F.linear(x, self._weight, self._bias)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return y

    def _tiles_that_agree(self, inputs: int) -> tuple[int, ...]:
        """The tile sizes that sum in TILE's order. Any other order shows at once in float32."""
        row = torch.randn(1, inputs, generator=torch.Generator().manual_seed(0))
        wanted = self._matmul(row.repeat(TILE, 1))[0]
        return tuple(
            tile
            for tile in PACKED_TILES
            if tile == TILE or bool((self._matmul(row.repeat(tile, 1)) == wanted).all())
        )
