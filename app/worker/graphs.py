"""Runs parts of a step from CUDA graphs: one for each of a fixed set of token counts."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..ops.base import Ints, Ops
from ..protocol import Progress

_STEPS = (2, 1), (4, 2), (8, 4), (16, 8), (128, 16), (384, 32), (2048, 128), (2**31, 256)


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


class Graphs:
    """Recordings of one function, which all leave their results in the same tensors."""

    def __init__(self) -> None:
        self._recorded: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self.results: list[Tensor] = []

    def replay(self, size: int) -> list[Tensor] | None:
        if size not in self._recorded:
            return None
        graph, results = self._recorded[size]
        graph.replay()
        return results

    def capture(self, function: Callable[[int], list[Tensor]], sizes: list[int]) -> Iterator[int]:
        """Largest first, so that the smaller graphs fit in its memory. Yields each size."""
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            if self.results:
                results = [
                    r[:size].copy_(new) for r, new in zip(self.results, function(size), strict=True)
                ]
            else:
                results = self.results = function(size)
            graph.capture_end()
            self._recorded[size] = graph, results
            yield size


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
