"""What the worker needs of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import StartupError
from ...loading.checkpoint import Checkpoint
from ...loading.model_config import ModelConfig
from ...ops.base import Ops
from ...vision.processor import ImageProcessor
from ..base import CachedLayer
from ..spec import ModelSpec
from .layers import TowerWeights

# Not cuDNN's, which would build a kernel within a step for each new size of image.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower(ABC):
    """Every rank has all of it. It takes one image at a time, so no batch can change the bits."""

    depth = 1  # embeddings for each token: the input's, then one to add after each first layer
    rope_sections: Sequence[int] = ()  # M-RoPE: how many pairs turn with time, row and column
    stand_in_id = 0  # see ImageTokens

    def __init__(
        self,
        config: ModelConfig,
        text: ModelSpec,
        processor: ImageProcessor,
        checkpoint: Checkpoint,
        ops: Ops,
    ) -> None:
        """`config` is that of the whole model."""
        self.processor, self.width, self._dtype = processor, text.hidden_size, ops.dtype
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=ops.device)
            for values in (processor.mean, processor.std)
        )
        weights = TowerWeights(checkpoint, ops)
        self._build(config, text, processor, weights)
        self.bytes = weights.bytes

    def __call__(self, pixels: Tensor) -> Tensor:
        """Bytes as [row, column, channel], to [token, depth * width]."""
        normalized = (pixels.float() * self.processor.scale - self._mean) / self._std
        with sdpa_kernel(_ATTENTIONS):
            return self._encode(normalized.to(self._dtype)).flatten(0, 1)

    def sees_ahead(self, layer: CachedLayer) -> bool:
        """Whether an image's tokens see each other in this layer of the text model."""
        return self.processor.bidirectional

    @abstractmethod
    def _build(
        self, config: ModelConfig, text: ModelSpec, processor: Any, weights: TowerWeights
    ) -> None: ...

    @abstractmethod
    def _encode(self, image: Tensor) -> Tensor:
        """A grid of pixels to a grid of tokens."""


def check_agreement(what: str, processor: object, model: object) -> None:
    if processor != model:
        raise StartupError(f"Its processor makes {what} {processor}, but config.json {model}.")
