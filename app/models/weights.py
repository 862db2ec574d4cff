"""Copies this rank's share of a checkpoint to the device, and builds layers from it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..protocol import Progress
from ..sharding.group import Group
from ..sharding.layers import Linear, Outputs, ParallelVocabulary, Projection
from ..sharding.partition import vocabulary_share
from .checkpoint import Checkpoint
from .ops.base import Norm, Ops


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        group: Group,
        report: Callable[[Progress], None],
        prefix: str = "",
    ) -> None:
        self.ops, self.group = ops, group
        self.bytes = 0
        self._checkpoint, self._report, self._prefix = checkpoint, report, prefix

    def each_layer(self, count: int, task: str = "Loading weights") -> Iterator[int]:
        for index in range(count):
            yield index
            self._report(Progress(task, index + 1, count))

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def whole(self, name: str, *shape: int) -> Tensor:
        return self._join([self._stored(name, *shape)])

    def norm(self, name: str, width: int, eps: float, centered: bool = False) -> Norm:
        bias = self.whole(f"{name}.bias", width) if centered else None
        return Norm(self.whole(f"{name}.weight", width), bias, eps)

    def linear(self, outputs: Sequence[Outputs], inputs: range, with_bias: bool) -> Linear:
        matrices, biases = [], []
        for projection, parts in groupby(outputs, key=lambda part: part[0]):
            cuts = _merged([features for _, features in parts])
            matrix = self._matrix(projection)
            matrices += [matrix[cut, inputs.start : inputs.stop] for cut in cuts]
            if projection.bias:
                bias = self._stored(f"{projection.name}.bias", projection.outputs)
                biases += [bias[cut] for cut in cuts]
        return self.ops.linear(self._join(matrices), self._join(biases) if with_bias else None)

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, tied: bool
    ) -> ParallelVocabulary:
        """A tied table may be stored under either name. Two that differ are not tied after all."""
        rows = vocabulary_share(size, self.group.size, self.group.rank)
        names = [f"{embedding}.weight", f"{head}.weight"]
        if tied:
            names = list(filter(self.has, names)) or names
        shards = [self._stored(name, size, width)[rows.start : rows.stop] for name in names]
        if tied and len(shards) == 2 and torch.equal(shards[0], shards[1]):
            del shards[1]
        tables = [self._join([shard], len(rows)) for shard in shards]
        return ParallelVocabulary(self.group, size, tables[0], self.ops.linear(tables[-1], None))

    def _matrix(self, projection: Projection) -> Tensor:
        name = f"{projection.name}.weight"
        if projection.transposed:
            return self._stored(name, projection.inputs, projection.outputs).T
        return self._stored(name, projection.outputs, projection.inputs)

    def _find(self, name: str) -> str | None:
        return next((n for n in (self._prefix + name, name) if n in self._checkpoint.names), None)

    def _stored(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.tensor(self._find(name) or name, *shape)

    def _join(self, parts: list[Tensor], rows: int | None = None) -> Tensor:
        """Stack the parts on the device, with zeros below them up to `rows`."""
        rows = rows or sum(map(len, parts))
        joined = torch.empty(
            rows, *parts[0].shape[1:], dtype=self.ops.dtype, device=self.ops.device
        )
        filled = 0
        for part in parts:
            joined[filled : filled + len(part)] = part
            filled += len(part)
        joined[filled:] = 0
        self.bytes += joined.nbytes
        return joined


def _merged(ranges: list[range]) -> list[slice]:
    """Join neighbours, so that a run of heads is one copy."""
    cuts: list[slice] = []
    for features in ranges:
        adjoins = cuts and cuts[-1].stop == features.start
        cuts.append(slice(cuts.pop().start if adjoins else features.start, features.stop))
    return cuts
