"""Parallel layers. Each pulls only its own shard from the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .group import Group
from .partition import vocabulary_share

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Projection:
    """A linear layer as the checkpoint stores it."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]


Outputs = tuple[Projection, range]


class Weights(Protocol):
    def linear(self, outputs: Sequence[Outputs], inputs: range, with_bias: bool) -> Linear:
        """One matmul that yields these output features, in order, from these input features."""


def column_parallel(weights: Weights, outputs: Sequence[Outputs]) -> Linear:
    """Takes the whole input, and gives this rank's output features."""
    projection, _ = outputs[0]
    return weights.linear(outputs, range(projection.inputs), any(p.bias for p, _ in outputs))


def row_parallel(weights: Weights, group: Group, projection: Projection, inputs: range) -> Linear:
    """Takes this rank's input features, and gives its term of the output.

    The caller sums the terms with `Group.sum`, so that two layers can share one collective.
    """
    outputs = [(projection, range(projection.outputs))]
    return weights.linear(outputs, inputs, projection.bias and group.rank == 0)


class ParallelEmbedding:
    """Split by token."""

    def __init__(self, group: Group, size: int, embedding: Callable[[Tensor], Tensor]) -> None:
        self._group, self.shard = group, embedding
        self._rows = vocabulary_share(size, group.size, group.rank)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self.shard(token_ids)
        local = token_ids - self._rows.start
        nearest = local.clamp(0, len(self._rows) - 1)
        vectors = self.shard(nearest)
        return self._group.sum(vectors.masked_fill_((local != nearest)[:, None], 0))


class ParallelVocabulary(ParallelEmbedding):
    """The embedding and the head, which is split by token too."""

    def __init__(
        self, group: Group, size: int, embedding: Callable[[Tensor], Tensor], head: Linear
    ) -> None:
        super().__init__(group, size, embedding)
        self._size, self.head = size, head

    def logits(self, hidden: Tensor) -> Tensor:
        return self._group.gather_columns(self.head(hidden))[:, : self._size]
