"""What the worker needs of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import StartupError
from ...loading.checkpoint import Checkpoint
from ...ops.base import Ops
from ...vision.processor import ImageProcessor
from ..base import CachedLayer


class Tower(ABC):
    """Every rank has all of it. It takes one image at a time, so no batch can change the bits."""

    depth = 1  # embeddings for each token: the input's, then one to add after each first layer
    rope_sections: Sequence[int] = ()  # M-RoPE: how many pairs turn with time, row and column
    stand_in_id = 0  # see ImageTokens

    def __init__(
        self, config: Any, processor: ImageProcessor, checkpoint: Checkpoint, ops: Ops
    ) -> None:
        """`config` is transformers' own, of the whole model."""
        self.processor, self._checkpoint, self._ops = processor, checkpoint, ops
        self.width: int = config.text_config.hidden_size
        self.bytes = 0
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=ops.device)
            for values in (processor.mean, processor.std)
        )
        self._build(config, processor)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Bytes as [row, column, channel], to [token, depth * width]."""
        normalized = (pixels.float() * self.processor.scale - self._mean) / self._std
        return self._encode(normalized.permute(2, 0, 1).to(self._ops.dtype).contiguous())

    def sees_ahead(self, layer: CachedLayer) -> bool:
        """Whether an image's tokens see each other in this layer of the text model."""
        return self.processor.bidirectional

    @abstractmethod
    def _build(self, config: Any, processor: Any) -> None: ...

    @abstractmethod
    def _encode(self, image: Tensor) -> Tensor:
        """Takes [channel, row, column]."""

    def _load(self, module: Any, *paths: str) -> Any:
        """Fill a module with the tensors under any of these paths."""
        checkpoint, ops, tensors = self._checkpoint, self._ops, {}
        for name, empty in module.state_dict().items():
            spellings = [f"{start}{path}.{name}" for path in paths for start in ("model.", "")]
            stored = next(filter(checkpoint.names.__contains__, spellings), spellings[0])
            tensor = checkpoint.tensor(stored, *empty.shape)
            tensors[name] = tensor.to(ops.device, ops.dtype, copy=True)
            self.bytes += tensors[name].nbytes
        module.load_state_dict(tensors, assign=True)
        return module.to(ops.device).eval()


def check_agreement(what: str, processor: object, model: object) -> None:
    if processor != model:
        raise StartupError(f"Its processor makes {what} {processor}, but config.json {model}.")
