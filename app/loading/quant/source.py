"""What a format's reader is, and what it reads from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.quantized import Quantized
from ...sharding.layers import Projection
from ..checkpoint import Checkpoint


@dataclass(frozen=True)
class StoredLayer:
    """One linear layer's tensors, by the last part of their names."""

    projection: Projection
    checkpoint: Checkpoint
    prefix: str  # may be absent from the checkpoint
    device: torch.device

    def name(self, part: str) -> str:
        return self.checkpoint.resolve(f"{self.projection.name}.{part}", self.prefix)

    def has(self, part: str) -> bool:
        return self.name(part) in self.checkpoint.names

    def read(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Without a `dtype` it must hold floats, and comes as float32.

        Experts are read many at a time, so a reader must allow for one more dimension in front.
        """
        tensor = self.checkpoint.tensor(self.name(part), *shape, dtype=dtype).to(self.device)
        return tensor if dtype else tensor.float()

    def raw(self, part: str) -> Tensor:
        """Unchecked and still on disk. Of experts, the first one's."""
        return self.checkpoint.raw(self.name(part))

    def each(self, read: Callable[["StoredLayer"], Quantized]) -> Quantized:
        """For a reader that can take only one matrix at a time."""
        return read(self)


# Gives None for a layer that the checkpoint left unquantized.
Reader = Callable[[StoredLayer], Quantized | None]
