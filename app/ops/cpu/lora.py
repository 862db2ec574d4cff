"""LoRA's terms, from lora.c."""

import ctypes

import torch
from torch import Tensor

from ..base import Ops
from ..lora import Lora, Targets
from .formats import FORMATS, dense


class TiledLora(Lora):
    def __init__(self, ops: Ops, kernels: ctypes.CDLL) -> None:
        super().__init__(ops, torch.float32)
        self._kernels = kernels

    def add(self, x: Tensor, y: Tensor, targets: Targets) -> None:
        if not len(self.tiles):
            return
        x, modules = dense(x, torch.int32 if targets.lookup else y.dtype), targets.modules
        self._kernels.add_lora(
            *(x.data_ptr(), y.data_ptr(), self.weights.data_ptr(), self.index.data_ptr()),
            *(self.tiles.ctypes.data, modules.data_ptr()),
            *(x.stride(0), targets.input_step, y.stride(0)),
            *(self.weights.stride(0), self.index.stride(0)),
            *(len(self.tiles), len(modules), targets.inputs, targets.lookup, FORMATS[y.dtype]),
            len(x) * targets.max_rank * (targets.inputs * (not targets.lookup) + y.shape[1]),
        )
