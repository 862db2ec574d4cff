"""A bare NCCL communicator. torch's own cannot join a group on Python 3.12."""

import ctypes

import torch
from torch import Tensor

from ..protocol import NCCL_ID_BYTES

_UINT8, _FLOAT32, _SUM = 1, 7, 0  # as in nccl.h


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * NCCL_ID_BYTES),)


class Communicator:
    def __init__(self, size: int, unique_id: bytes, rank: int) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle, by_value = ctypes.c_void_p(), _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._handle), size, by_value, rank)

    def __del__(self) -> None:
        if getattr(self, "_handle", None):
            self._library.ncclCommAbort(self._handle)  # which does not wait for the other ranks

    def sum(self, floats: Tensor) -> None:
        self._in_place("ncclAllReduce", floats, _FLOAT32, _SUM)

    def broadcast(self, octets: Tensor, root: int) -> None:
        self._in_place("ncclBroadcast", octets, _UINT8, root)

    def _in_place(self, name: str, tensor: Tensor, *options: int) -> None:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call(name, data, data, count, *options, self._handle, stream)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
