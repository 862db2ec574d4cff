"""Which tower follows each family's processor."""

from ...loading.checkpoint import Checkpoint
from ...loading.model_config import ModelConfig
from ...ops.base import Ops
from ...vision import families
from ...vision.processor import ImageProcessor
from ..spec import ModelSpec
from .base import Tower
from .gemma4 import Gemma4Tower
from .pixtral import PixtralTower
from .qwen import QwenTower
from .siglip import Gemma3Tower, Idefics3Tower

# With how the `model_type` of its `vision_config` starts, if there is one.
_TOWERS: dict[type[ImageProcessor], tuple[type[Tower], str]] = {
    families.Gemma3Processor: (Gemma3Tower, "siglip"),
    families.Gemma4Processor: (Gemma4Tower, "gemma4"),
    families.Idefics3Processor: (Idefics3Tower, "idefics3"),
    families.PixtralProcessor: (PixtralTower, "pixtral"),
    families.QwenProcessor: (QwenTower, "qwen3"),
}


def build_tower(
    config: ModelConfig,
    text: ModelSpec,
    processor: ImageProcessor,
    checkpoint: Checkpoint,
    ops: Ops,
) -> Tower:
    (tower, usual), vision = _TOWERS[type(processor)], config.section("vision_config")
    if not (kind := vision.text("model_type", default=usual)).startswith(usual):
        vision.refuse("model_type", kind)
    return tower(config, text, processor, checkpoint, ops)
