"""Runs a forward pass from CUDA graphs: one for each of a fixed set of token counts."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..protocol import Progress
from .batch import Packing
from .ops.base import Ops


def bucket_sizes(largest: int) -> list[int]:
    """Close enough that padding up to the next one costs a few percent at most."""
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        octave = 1 << (size.bit_length() - 1)
        size += size if size < 16 else max(16, octave // (8 if size < 1024 else 16))
    return [*sizes, largest]


class Buckets:
    """The heights that products see. Fixed ones are what lets them be captured and checked."""

    def __init__(self, largest: int, padded: bool) -> None:
        self.sizes = bucket_sizes(largest) if padded else []

    def round_up(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)] if self.sizes else count


class Pass:
    """A function of (token ids, positions, slots), its inputs and output at fixed addresses."""

    def __init__(
        self,
        function: Callable[[Tensor, Tensor, Tensor], Tensor],
        ops: Ops,
        buckets: Buckets,
        token_table: Tensor,
        max_tokens: int,
    ) -> None:
        self._function, self._ops, self._buckets = function, ops, buckets
        self._token_table = token_table
        self._inputs = torch.zeros(3 * _aligned(max_tokens), dtype=torch.int32, device=ops.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, packing: Packing) -> Tensor:
        count, positions = len(packing.slots), packing.spans.positions
        size = self._buckets.round_up(count)
        cells = packing.rows * self._token_table.shape[1] + positions
        inputs = np.zeros((3, _aligned(size)), np.int32)
        inputs[:, :count] = cells, positions, packing.slots
        inputs[2, count:] = -1
        self._ops.upload(inputs.ravel(), self._inputs)
        if size not in self._graphs:
            return self._run(size)
        graph, output = self._graphs[size]
        graph.replay()
        return output

    def capture(self, width: int, report: Callable[[Progress], None], task: str) -> None:
        """Largest first, so that the smaller graphs fit in the memory of the first."""
        sizes, pool = self._buckets.sizes, torch.cuda.graph_pool_handle()
        output = torch.empty(sizes[-1], width, dtype=self._ops.dtype, device=self._ops.device)
        for size in reversed(sizes):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            output[:size] = self._run(size)
            graph.capture_end()
            self._graphs[size] = graph, output[:size]
            report(Progress(task, len(self._graphs), len(sizes)))

    def _run(self, size: int) -> Tensor:
        cells, positions, slots = self._inputs[: 3 * _aligned(size)].view(3, -1)[:, :size]
        return self._function(self._token_table.view(-1).index_select(0, cells), positions, slots)


def _aligned(count: int) -> int:
    """Triton compiles another kernel for a pointer that is no multiple of 16 bytes."""
    return -(-count // 4) * 4
