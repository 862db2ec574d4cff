"""Memory for weights and activations, apart from the heap."""

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**29  # costs nothing until it is written
_LINE = 64
_SMALL = 128 * 1024


class Arena:
    """Lays weights end to end in huge pages, since every step reads them all."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, _CHUNK), mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel may be built without them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken.view(dtype).view(shape)


class _Workspace:
    """Puts each large activation in the first gap. The heap would fragment to twice the size."""

    def __init__(self) -> None:
        self._memory, self._lock = mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE), threading.Lock()
        self._ends: dict[int, int] = {}  # of the parts in use, by their starts

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if dtype is torch.float32 and rows * width * 4 < _SMALL:
            return torch.from_numpy(np.empty((rows, width), np.float32))  # quicker than torch.empty
        start, size = 0, rows * width * dtype.itemsize
        with self._lock:
            for taken, end in sorted(self._ends.copy().items()):
                if start + size <= taken:
                    break
                start = end
            if size < _SMALL or start + size > _CHUNK:
                return torch.empty(rows, width, dtype=dtype)
            self._ends[start] = start + size + -size % _LINE
        part = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(part, self._ends.pop, start)
        return torch.from_numpy(part).view(dtype).view(rows, width)


empty = _Workspace().empty
