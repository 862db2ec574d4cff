"""Gives a rank's GPU memory to a trainer, and takes it back."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..errors import StartupError
from ..loading.transfer import transfers
from ..ops.cuda.pools import Pool


class SleepingMemory:
    """The cache and the graphs' scratch space wake as zeros. The rest lies with the weights."""

    def __init__(self, device: torch.device) -> None:
        # Trainers often ask for these in the environment, and torch would then bypass the pools.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        self._device = device
        self.weights, self.cache = Pool(device), Pool(device)
        self._scratch = [self.cache]
        self._saved: list[tuple[Tensor, Tensor]] | None = None  # on the GPU, and on the host

    def graph_pool(self) -> tuple[int, int]:
        self._scratch.append(Pool(self._device))
        return self._scratch[-1].id

    def sleep(self, dropped: Iterable[Tensor]) -> None:
        """The `dropped` tensors get no copy on the host."""
        for pool in self._scratch:
            pool.release()
        if self._saved is None:
            self._saved = self._save(dropped)
            self.weights.release()
        torch.cuda.empty_cache()

    def wake_weights(self) -> None:
        if self._saved is not None:
            _restore([self.weights])
            for gpu, host in self._saved:
                transfers(self._device).upload(host, gpu)
            transfers(self._device).wait()
            self._saved = None

    def wake_cache(self) -> None:
        _restore(self._scratch)

    def _save(self, dropped: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        whole = {x.data_ptr() for x in dropped if x.nbytes == x.untyped_storage().nbytes()}
        kept = [gpu for gpu in self.weights.contents() if gpu.data_ptr() not in whole]
        # NumPy asks for huge pages, which are far quicker to touch and to free.
        saved = [(gpu, torch.from_numpy(np.empty(len(gpu), np.uint8))) for gpu in kept]
        for gpu, host in saved:
            transfers(self._device).download(gpu, host)
        transfers(self._device).wait()
        return saved


def _restore(pools: list[Pool]) -> None:
    try:
        for pool in pools:
            pool.restore()
    except MemoryError:
        for pool in pools:
            pool.release()
        raise StartupError(
            "The GPU has no room for the model to wake; free what was taken while it slept."
        ) from None
    torch.cuda.synchronize()
