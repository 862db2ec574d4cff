"""LoRA's terms, one adapter and one module at a time."""

import numpy as np
from torch import Tensor

from ..lora import Lora, Targets, padded
from .linear import TiledLinear


class ReferenceLora(Lora):
    def add(self, x: Tensor, y: Tensor, targets: Targets) -> None:
        inputs, owners = targets.inputs, self.tiles[:, 0]
        for adapter_index in np.unique(owners).tolist():
            listed = self.tiles[owners == adapter_index, 1:]
            tokens, weights = self.ops.upload(listed[listed >= 0]), self.weights[adapter_index]
            for at, (module, first, width) in enumerate(targets.modules.tolist()):
                rank, start = self.index[adapter_index, module].tolist()
                if not rank:
                    continue
                middle = start + rank * padded(inputs)
                a = weights[start:middle].view(rank, -1)[:, :inputs]
                b = weights[middle : middle + rank * padded(width)].view(rank, -1)[:, :width]
                if targets.lookup:
                    low = a.T[x[tokens]]
                else:
                    low = _matmul(x.narrow(1, at * targets.input_step, inputs)[tokens].float(), a)
                columns = y[:, first : first + width]
                columns[tokens] = _matmul(low, b.T).add_(columns[tokens]).to(y.dtype)


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    return TiledLinear(weight.contiguous(), None, lasting=False)(x)
