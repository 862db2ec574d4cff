"""Copies between host and GPU at the speed of the bus, which no single core can feed."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.host_copy import copy_threads

_PIECE_BYTES = 2**23
_SWITCH_SECONDS = 2e-4  # by default a thread waits 5 ms for the GIL, longer than a piece takes

Bytes = NDArray[np.uint8]


class _Lane(threading.local):
    """A thread's own stream and pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)  # apart from torch's usual streams
        self.pinned = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True).numpy()


class Transfers:
    """Copies run in the background until `wait`. Nothing may touch their two ends meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self._lane, self._pending = _Lane(device), list[Future[None]]()
        threads = copy_threads()
        self._pool = ThreadPoolExecutor(threads, initializer=self._enter_lane, initargs=(device,))

    @staticmethod
    def takes(stored: Tensor, out: Tensor) -> bool:
        """Whether the copy is of plain rows of bytes."""
        if not (stored.is_cpu and out.is_cuda and stored.dtype == out.dtype and out.numel()):
            return False
        rows = stored.dim() == 2 and stored.stride(1) == 1 and stored[0].nbytes <= _PIECE_BYTES
        return out.is_contiguous() and (stored.is_contiguous() or rows)

    def upload(self, stored: Tensor, out: Tensor) -> None:
        self._submit(self._upload, stored, out)

    def download(self, source: Tensor, out: Tensor) -> None:
        self._submit(self._download, out, source)

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        for piece in pending:
            piece.result()

    def _submit(
        self, copy: Callable[[Bytes, Tensor, torch.cuda.Event], None], host: Tensor, gpu: Tensor
    ) -> None:
        """Earlier kernels may still use that part of the GPU's memory, so pieces wait for them."""
        data = (host.view(-1) if host.is_contiguous() else host).view(torch.uint8).numpy()
        row_bytes, after = data[0].nbytes, torch.cuda.current_stream().record_event()
        rows = _PIECE_BYTES // row_bytes
        for index, piece in enumerate(gpu.view(-1).view(torch.uint8).split(rows * row_bytes)):
            part = data[index * rows : (index + 1) * rows]
            self._pending.append(self._pool.submit(copy, part, piece, after))

    def _enter_lane(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(self._lane.stream)

    def _upload(self, host: Bytes, gpu: Tensor, after: torch.cuda.Event) -> None:
        staged = self._lane.pinned[: host.size]
        np.copyto(staged.reshape(host.shape), host)
        self._lane.stream.wait_event(after)
        with torch.inference_mode():
            gpu.copy_(torch.from_numpy(staged))

    def _download(self, host: Bytes, gpu: Tensor, after: torch.cuda.Event) -> None:
        staged = self._lane.pinned[: host.size]
        self._lane.stream.wait_event(after)
        torch.from_numpy(staged).copy_(gpu)
        np.copyto(host, staged.reshape(host.shape))


@cache
def transfers(device: torch.device) -> Transfers:
    return Transfers(device)


@contextlib.contextmanager
def sharing_the_gil() -> Iterator[None]:
    """For Python code that runs beside the copies."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
