"""A linear layer that keeps its weights packed, and unpacks a block of outputs at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import BITS, FP8_MAX, TABLES, Quantized, code_values, in_runs
from .linear import TiledLinear

_BLOCK = 2**20  # weights; they stay in the CPU's cache while they are used


class PackedLinear:
    def __init__(self, matrix: Quantized, bias: Tensor | None) -> None:
        runs = in_runs(matrix)
        self._kind, self._rounds_inputs = matrix.kind, matrix.rounds_inputs
        self._bias, self._order, self._width = bias, runs.order, runs.codes.shape[1]
        codes = runs.codes.contiguous()
        if matrix.kind in TABLES:  # one look-up gives a byte's two neighbouring values
            values = code_values(matrix.kind, codes.device)
            self._pairs = torch.cartesian_prod(values, values).view(torch.int64).flatten()
            codes = codes[:, 0::2] << 4 | codes[:, 1::2]
        elif BITS[matrix.kind] == 4:
            low, high = codes.chunk(2, 1)
            codes = low | high << 4
        tensors = codes, runs.scales[:, :, None], runs.zeros[:, :, None]
        block_rows = max(_BLOCK // self._width // 64, 1) * 64
        self._blocks = list(zip(*(tensor.split(block_rows) for tensor in tensors), strict=True))
        self.bytes = sum(tensor.nbytes for tensor in tensors)

    def __call__(self, x: Tensor) -> Tensor:
        dtype, x = x.dtype, x.float()
        if self._rounds_inputs:
            x = _round_to_fp8(x)
        if self._order is not None:
            x = F.pad(x, (0, 1))[:, self._order]
        x = F.pad(x, (0, self._width - x.shape[1]))
        matmuls = (TiledLinear(self._unpack(*b), None, lasting=False) for b in self._blocks)
        y = torch.cat([matmul(x) for matmul in matmuls], 1)
        return (y if self._bias is None else y + self._bias).to(dtype)

    def _unpack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        shape = len(codes), scales.shape[1], -1
        if self._kind in TABLES:
            values = self._pairs.index_select(0, codes.flatten().int()).view(torch.float32)
        elif self._kind == "fp8":  # as float16 bits, since torch converts FP8 one value at a time
            bits = codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
            values, scales = bits.view(torch.float16).float(), scales * 256
        else:
            whole = torch.cat([codes & 15, codes >> 4], 1) if self._kind == "int4" else codes
            values = whole.float().view(shape).sub_(zeros.float())
        return values.view(shape).mul_(scales).flatten(1)


def _round_to_fp8(x: Tensor) -> Tensor:
    largest = x.abs().amax(1, keepdim=True).clamp(min=1e-12)
    factor = torch.full_like(largest, FP8_MAX) / largest
    return (x * factor).to(torch.float8_e4m3fn).float() * (largest / FP8_MAX)
