"""What the worker needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..ops.base import Heads, Ints
from ..ops.recurrent import DeltaHeads
from .batch import Batch, Chunks


@dataclass(frozen=True)
class CachedLayer:
    """A layer that keeps keys and values."""

    heads: Heads
    window: int = 0
    shares: int | None = None  # it keeps none, and reads those of this one of the cached layers


class Model(ABC):
    cached_layers: Sequence[CachedLayer] = ()
    recurrent_layers: Sequence[DeltaHeads] = ()  # all alike
    has_encoder = False
    is_causal = True
    is_native = True  # written in `Ops`, so its steps can be padded and run from CUDA graphs
    own_cache_bytes = 0  # for each token, of a model that keeps a cache of its own

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The hidden states."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """For any rows of the hidden states, which it may overwrite."""

    def hidden_bounds(self, chunks: Chunks, cu_seqlens: Ints) -> Ints:
        """Where each chunk's hidden states lie. Unless it is scored, only its last is needed."""
        return cu_seqlens
