"""Loads the vision tower, and keeps the embeddings of the images that it saw last."""

import math
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..config import EngineSettings
from ..errors import StartupError, first_line
from ..loading.checkpoint import Checkpoint
from ..loading.model_config import ModelConfig
from ..models.spec import ModelSpec, T5Spec
from ..ops.base import Limits, Ops
from ..ops.threads import torch_threads
from ..protocol import Image
from .device import choose_limits

if TYPE_CHECKING:
    from ..models.towers.base import Tower

_KEPT_BYTES = 2**28
_TRIAL_TOKENS = 4096


def load_tower(
    folder: Path,
    config: ModelConfig,
    spec: ModelSpec | T5Spec,
    settings: EngineSettings,
    checkpoint: Checkpoint,
    ops: Ops,
) -> tuple["Tower | None", str]:
    """The tower, or else why the model takes no images. It still serves text then."""
    if not config.has("vision_config") or isinstance(spec, T5Spec):
        return None, "it has no vision tower"
    if settings.language_model_only:
        return None, "the server runs with --language-model-only"
    if not settings.max_images:
        return None, "--limit-mm-per-prompt allows no image"
    from ..models.towers.families import build_tower  # Pillow would slow every other start
    from ..vision.families import PROCESSORS, read_processor

    if (kind := config.text("model_type")) not in PROCESSORS:
        return None, f"Tailrace serves only the text of {kind!r} models"
    try:
        processor = read_processor(folder)
        if processor.bidirectional and settings.attention == "flash-attn":
            return None, "--attention flash-attn cannot let an image's tokens see each other"
        budget = choose_limits(settings, ops.device, spec.max_positions, spec.extrapolates).tokens
        if processor.bidirectional and budget < (needed := processor.most_tokens):
            return None, f"an image needs a --max-num-batched-tokens of at least {needed}"
        return build_tower(config, spec, processor, checkpoint, ops), ""
    except StartupError as error:
        return None, f"its vision tower is unusable ({first_line(error).rstrip('.')})"


class ImageEncoder:
    """An image is wanted again by its next chunk, and when a cached prefix ends inside it."""

    def __init__(self, tower: "Tower", ops: Ops, limits: Limits) -> None:
        self.tower, self._ops = tower, ops
        self._context = limits.context
        self._threads = torch.get_num_threads()
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()
        self._kept_bytes = 0

    def __call__(self, image: Image) -> Tensor:
        if image.digest not in self._kept:
            shape = image.height, image.width, 3
            pixels = np.frombuffer(image.pixels, np.uint8)[-math.prod(shape) :].reshape(shape)
            # Once the model has loaded, torch keeps to one. On a CPU the tower needs them all.
            with torch_threads(self._threads):
                embeddings = self.tower(self._ops.upload(pixels.copy()))
            self._kept[image.digest] = embeddings
            self._kept_bytes += embeddings.nbytes
            while self._kept_bytes > max(_KEPT_BYTES, embeddings.nbytes):
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        self._kept.move_to_end(image.digest)
        return self._kept[image.digest]

    def forget(self) -> None:
        """The kept embeddings are of weights that are gone."""
        self._kept.clear()
        self._kept_bytes = 0

    def peak_gpu_bytes(self) -> int:
        """For the largest tile, with the kept embeddings beside it.

        Memory grows with a tile's area, but time with the area's square. So a smaller one is run.
        """
        largest_tile = self.tower.processor.largest_tile
        width, height = largest_tile(min(self._context, _TRIAL_TOKENS))
        growth = math.prod(largest_tile(self._context)) / (width * height)
        torch.cuda.empty_cache()
        resting = torch.cuda.memory_reserved()
        embeddings = self.tower(self._ops.upload(np.zeros((height, width, 3), np.uint8)))
        working = torch.cuda.memory_reserved() - resting
        return int(growth * working + max(_KEPT_BYTES, growth * embeddings.nbytes))
