"""Runs parts of a step from CUDA graphs: one for each of a fixed set of token counts."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.base import Ints, Ops
from ..protocol import Progress

_STEPS = (2, 1), (4, 2), (8, 4), (16, 8), (128, 16), (384, 32), (2048, 128), (2**31, 256)

PoolId = Any
_options = ContextVar[tuple[Callable[[], PoolId], bool]](
    "capturing", default=(torch.cuda.graph_pool_handle, False)
)


def bucket_sizes(largest: int) -> list[int]:
    """From 384 on they are whole tiles of a matmul, since part of a tile costs as much."""
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        size += next(step for below, step in _STEPS if size < below)
    return [*sizes, largest]


class Buckets:
    """The token counts that matmuls see. Fixed ones are what lets them be captured and checked."""

    def __init__(self, largest: int, padded: bool) -> None:
        self.largest = largest
        self.sizes = bucket_sizes(largest) if padded else []

    def round_up(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)] if self.sizes else count


@contextmanager
def capturing(new_pool: Callable[[], PoolId], on_demand: bool) -> Iterator[None]:
    """Says where graphs keep their memory, and whether each waits until a step first needs it."""
    token = _options.set((new_pool, on_demand))
    try:
        yield
    finally:
        _options.reset(token)


class Graphs:
    """Recordings of one function, which all leave their results in the same tensors."""

    def __init__(self) -> None:
        self._recorded: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._sizes: list[int] = []
        self.results: list[Tensor] = []

    def replay(self, size: int) -> list[Tensor] | None:
        if size not in self._recorded:
            if size not in self._sizes:
                return None
            self._record(size)
        graph, results = self._recorded[size]
        graph.replay()
        return results

    def capture(self, function: Callable[[int], list[Tensor]], sizes: list[int]) -> Iterator[int]:
        """Largest first, so that the smaller graphs fit in its memory. Yields each size."""
        new_pool, on_demand = _options.get()
        self._function, self._sizes, self._pool = function, sizes, new_pool()
        for size in reversed(sizes[-1:] if on_demand else sizes):
            self._record(size)
            yield size

    def _record(self, size: int) -> None:
        graph = torch.cuda.CUDAGraph()
        with _collector_paused(), torch.cuda.stream(_recording_stream()):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            results = self._function(size)
            if self.results:
                results = [
                    r[:size].copy_(new) for r, new in zip(self.results, results, strict=True)
                ]
            graph.capture_end()
        self.results = self.results or results
        self._recorded[size] = graph, results


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing another graph would break a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _recording_stream() -> torch.cuda.Stream:
    """Not that of the steps, on which other threads record events as they free pinned memory."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # cuBLAS cannot set itself up during a recording
        x = torch.zeros(16, 16, dtype=torch.float16, device="cuda")
        torch.nn.functional.linear(x, x, x[0])
    return stream


class GraphRunner:
    """A function of named inputs, an integer for each token, at fixed addresses."""

    def __init__(
        self, function: Callable[..., Tensor], ops: Ops, buckets: Buckets, padding: dict[str, int]
    ) -> None:
        """`padding` names the inputs, each with its value for the tokens that fill a bucket."""
        self._function, self._ops, self._buckets, self._padding = function, ops, buckets, padding
        room = len(padding) * aligned(buckets.largest)
        self._inputs = torch.zeros(room, dtype=torch.int32, device=ops.device)
        self._graphs = Graphs()

    def __call__(self, inputs: dict[str, Ints]) -> Tensor:
        count = len(next(iter(inputs.values())))
        size = self._buckets.round_up(count)
        staged = np.empty((len(self._padding), aligned(size)), np.int32)
        for values, (name, padding) in zip(staged, self._padding.items(), strict=True):
            values[:count], values[count:] = inputs[name], padding
        self._ops.upload(staged.ravel(), self._inputs)
        return (self._graphs.replay(size) or self._run(size))[0]

    def capture(self, report: Callable[[Progress], None], task: str) -> Tensor:
        """Returns the tensor that every result starts in from now on."""
        sizes = self._buckets.sizes
        for done, _ in enumerate(self._graphs.capture(self._run, sizes), 1):
            report(Progress(task, done, len(sizes)))
        return self._graphs.results[0]

    def _run(self, size: int) -> list[Tensor]:
        names = self._padding
        inputs = self._inputs[: len(names) * aligned(size)].view(len(names), -1)[:, :size]
        return [self._function(**dict(zip(names, inputs, strict=True)))]


def aligned(count: int) -> int:
    """Triton compiles another kernel for a pointer that is no multiple of 16 bytes."""
    return -(-count // 4) * 4
