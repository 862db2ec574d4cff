"""Copies within the host's memory, on threads that sleep while they have nothing to do.

Torch's threads spin after each copy, and a copy waits for all of them. Where processes share their
cores, a copy of any size then takes milliseconds, and a model with experts needs thousands.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PIECE_BYTES = 2**20
_MOST_THREADS = 12
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # NumPy lacks bf16

_Copy = tuple[NDArray[Any], NDArray[Any]]  # to, from


def copy_threads() -> int:
    return min(_MOST_THREADS, len(os.sched_getaffinity(0)))


def host_copy(source: Tensor | Sequence[Tensor], out: Tensor) -> None:
    """Several tensors are stacked. Torch does whatever converts or transposes."""
    pairs = [(out, source)] if isinstance(source, Tensor) else zip(out, source, strict=True)
    copies = list[_Copy]()
    for target, part in pairs:
        if _is_plain(target, part):
            copies += _pieces(_bits(target), _bits(part))
        else:
            target.copy_(part)
    threads = min(copy_threads(), len(copies), out.nbytes // _PIECE_BYTES)
    remaining = iter(copies)  # shared, so that a thread which gets no core holds nothing up
    others = [_pool().submit(_run, remaining) for _ in range(threads - 1)]
    _run(remaining)
    for other in others:
        if not other.cancel():
            other.result()


def _is_plain(target: Tensor, source: Tensor) -> bool:
    alike = (source.dtype, source.shape) == (target.dtype, target.shape)
    return alike and source.is_cpu and source.stride()[-1:] == (1,)


def _bits(tensor: Tensor) -> NDArray[Any]:
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def _pieces(target: NDArray[Any], source: NDArray[Any]) -> Iterator[_Copy]:
    if target.nbytes <= _PIECE_BYTES:
        yield target, source
    elif half := len(target) // 2:
        yield from _pieces(target[:half], source[:half])
        yield from _pieces(target[half:], source[half:])
    else:
        yield from _pieces(target[0], source[0])


def _run(copies: Iterator[_Copy]) -> None:
    for target, source in copies:
        np.copyto(target, source)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS)


os.register_at_fork(after_in_child=_pool.cache_clear)  # its threads stay with the parent
