"""The cache's tensors."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..ops.base import Heads


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU they are NumPy's, which cost no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    as_bytes = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(as_bytes).view(dtype)


class Storage:
    """Where the layers of each cache group lie in the pool's memory, [part, block, byte].

    A layer's page holds one block's keys and values. A part has room for the largest page, or for
    several smaller ones, whose layers then reach block b at `b * stride` of their own tensors.
    """

    def __init__(
        self, heads: Sequence[Heads], groups: Sequence[int], block_size: int, dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._shapes = [(1 if h.latent else 2, h.kv, block_size, h.dim) for h in heads]
        sizes = [math.prod(shape) * dtype.itemsize for shape in self._shapes]
        self.part_bytes = math.lcm(*sizes)
        self.strides = [self.part_bytes // size for size in sizes]
        self._places, used = dict[int, tuple[int, int]](), Counter[int]()
        for layer in sorted(range(len(sizes)), key=self.strides.__getitem__):
            page = -(-used[groups[layer]] // sizes[layer])
            self._places[layer] = divmod(page, self.strides[layer])
            used[groups[layer]] = (page + 1) * sizes[layer]
        self.parts = -(-max(used.values(), default=0) // self.part_bytes)
        self.block_bytes = self.parts * self.part_bytes

    def allocate(self, num_blocks: int, device: torch.device) -> Tensor:
        """Zeroed, because attention multiplies the unused slots of a block by zero."""
        return lazy_zeros((self.parts, num_blocks, self.part_bytes), torch.uint8, device)

    def layer(self, memory: Tensor, index: int) -> Tensor:
        """[block, key or value, head, token, dim]. Latent attention has only keys."""
        part, first = self._places[index]
        return memory[part].view(self._dtype).view(-1, *self._shapes[index])[first:]
