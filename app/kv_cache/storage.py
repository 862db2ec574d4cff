"""The cache's tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    kv_heads: int
    block_size: int
    head_dim: int
    dtype: torch.dtype
    parts: int = 2  # keys and values; latent attention has only keys

    @property
    def block_bytes(self) -> int:
        values = self.layers * self.parts * self.kv_heads * self.block_size * self.head_dim
        return values * self.dtype.itemsize

    def allocate(self, num_blocks: int, device: torch.device) -> list[Tensor]:
        """One [block, key or value, head, token, dim] tensor a layer.

        Zeroed, because attention multiplies the unused slots of a block by zero.
        """
        size = num_blocks * self.block_bytes
        if device.type == "cpu" and size:  # NumPy's zeros cost no memory until they are written
            memory = torch.from_numpy(np.zeros(size, np.uint8))
        else:
            memory = torch.zeros(size, dtype=torch.uint8, device=device)
        shape = (self.layers, num_blocks, self.parts, self.kv_heads, self.block_size, self.head_dim)
        return list(memory.view(self.dtype).view(shape))
