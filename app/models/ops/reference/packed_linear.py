"""A product that keeps its weights packed, and unpacks a block of outputs at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...quant.matrix import BITS, FP8_MAX, TABLES, Quantized, code_values, in_runs
from .linear import TILE

_BLOCK = 2**20  # weights; they stay in the processor's cache while they are used


class PackedLinear:
    def __init__(self, matrix: Quantized, bias: Tensor | None) -> None:
        runs = in_runs(matrix)
        self._kind, self._rounds_inputs = matrix.kind, matrix.rounds_inputs
        self._bias, self._order, self._width = bias, runs.order, runs.codes.shape[1]
        self._values = code_values(matrix.kind, runs.codes.device)
        codes = runs.codes.contiguous()
        if BITS[matrix.kind] == 4:
            low, high = codes.chunk(2, 1)
            codes = low | high << 4
        tensors = codes, runs.scales[:, :, None], runs.zeros[:, :, None]
        height = max(_BLOCK // self._width // TILE, 1) * TILE
        self._blocks = list(zip(*(tensor.split(height) for tensor in tensors), strict=True))
        self.bytes = sum(tensor.nbytes for tensor in tensors)

    def __call__(self, x: Tensor) -> Tensor:
        rows, dtype, x = len(x), x.dtype, x.float()
        if self._rounds_inputs:
            x = _round_to_fp8(x)
        if self._order is not None:
            x = F.pad(x, (0, 1))[:, self._order]
        tiles = F.pad(x, (0, self._width - x.shape[1], 0, -rows % TILE)).contiguous().split(TILE)
        columns = []
        for block in self._blocks:
            weight = self._unpack(*block)
            columns.append(torch.cat([F.linear(tile, weight) for tile in tiles])[:rows])
        y = torch.cat(columns, 1)
        return (y if self._bias is None else y + self._bias).to(dtype)

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        if BITS[self._kind] == 4:
            codes = torch.cat([codes & 15, codes >> 4], 1)
        shape = len(codes), scales.shape[1], -1
        if self._kind in TABLES or self._kind == "fp8":
            values = self._values.index_select(0, codes.flatten().int()).view(shape)
        else:
            values = codes.float().view(shape).sub_(zeros.float())
        return values.mul_(scales).flatten(1)


def _round_to_fp8(x: Tensor) -> Tensor:
    largest = x.abs().amax(1, keepdim=True).clamp(min=1e-12)
    factor = torch.full_like(largest, FP8_MAX) / largest
    return (x * factor).to(torch.float8_e4m3fn).float() * (largest / FP8_MAX)
