"""Memory for the packed weights."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK = 256 * 2**20  # costs nothing until it is written
_LINE = 64


class Arena:
    """Lays tensors end to end in huge pages, which a step reads faster than the heap's."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, _CHUNK), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only Linux has them, and not always
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken.view(dtype).view(shape)
