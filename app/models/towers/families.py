"""Each family's tower: which modules it has, and how they take an image."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from ...errors import StartupError, first_line
from ...loading.checkpoint import Checkpoint
from ...ops.base import Ops
from ...vision.families import (
    Gemma3Processor,
    Gemma4Processor,
    Idefics3Processor,
    PixtralProcessor,
    QwenProcessor,
)
from ...vision.processor import ImageProcessor
from ..base import CachedLayer
from .base import Tower, check_agreement


class Idefics3Tower(Tower):
    def _build(self, config: Any, processor: Idefics3Processor) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        tokens = (processor.side / config.vision_config.patch_size / config.scale_factor) ** 2
        check_agreement("a tile's tokens", processor.tile_tokens, tokens)
        self._tower = self._load(_vision_model(config), "vision_model")
        self._projector = self._load(Idefics3Connector(config), "connector")

    def _encode(self, image: Tensor) -> Tensor:
        embeddings: Tensor = self._projector(self._tower(image[None]).last_hidden_state)
        return embeddings[0]


class QwenTower(Tower):
    def _build(self, config: Any, processor: QwenProcessor) -> None:
        vision = config.vision_config
        self._sizes = processor.patch, processor.merge, processor.frames
        wanted = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        check_agreement("the patch, merge and frame sizes", self._sizes, wanted)
        self._tower = self._load(_vision_model(config), "visual")
        # Its convolution steps by whole patches, and is many times quicker as a matmul.
        convolution = self._tower.patch_embed.proj
        linear = torch.nn.Linear(1, 1)
        linear.weight = torch.nn.Parameter(convolution.weight.flatten(1))
        linear.bias, self._tower.patch_embed = convolution.bias, linear
        self.depth = 1 + len(getattr(self._tower, "deepstack_visual_indexes", ()))
        if self.depth > config.text_config.num_hidden_layers:
            raise StartupError("Its deepstack reaches the text model's last layer.")
        usual = [24, 20, 20] if config.model_type == "qwen3_vl" else [11, 11, 10]
        self.rope_sections = config.text_config.rope_parameters.get("mrope_section", usual)

    def _encode(self, image: Tensor) -> Tensor:
        patch, merge, frames = self._sizes
        rows, columns = image.shape[1] // patch, image.shape[2] // patch
        # The patches of one token lie together, and each is a video of equal frames.
        cells = image.view(3, 1, rows // merge, merge, patch, columns // merge, merge, patch)
        cells = cells.expand(3, frames, *cells.shape[2:]).permute(2, 5, 3, 6, 0, 1, 4, 7)
        grid = torch.tensor([[1, rows, columns]], device=image.device)
        output = self._tower(cells.reshape(rows * columns, -1), grid_thw=grid)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)


class PixtralTower(Tower):
    def _build(self, config: Any, processor: PixtralProcessor) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        cell = config.vision_config.patch_size * config.spatial_merge_size
        check_agreement("a token's side", processor.cell, cell)
        layers = config.vision_feature_layer
        self._layers = [layers] if isinstance(layers, int) else layers
        self._tower = self._load(_vision_model(config), "vision_tower")
        self._projector = self._load(Mistral3MultiModalProjector(config), "multi_modal_projector")

    def _encode(self, image: Tensor) -> Tensor:
        sizes = torch.tensor([image.shape[1:]])
        states = self._tower(image[None], sizes, output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][0] for layer in self._layers], 1)
        embeddings: Tensor = self._projector(features, sizes)
        return embeddings


class Gemma3Tower(Tower):
    def _build(self, config: Any, processor: Gemma3Processor) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        check_agreement("an image's size", processor.size, (config.vision_config.image_size,) * 2)
        check_agreement("an image's tokens", processor.most_tokens, config.mm_tokens_per_image)
        self._tower = self._load(_vision_model(config), "vision_tower", "vision_tower.vision_model")
        self._projector = self._load(Gemma3MultiModalProjector(config), "multi_modal_projector")

    def _encode(self, image: Tensor) -> Tensor:
        embeddings: Tensor = self._projector(self._tower(image[None]).last_hidden_state)
        return embeddings[0]


class Gemma4Tower(Tower):
    def _build(self, config: Any, processor: Gemma4Processor) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        vision, text = config.vision_config, config.text_config
        sizes, wanted = (
            (processor.patch, processor.pool),
            (vision.patch_size, vision.pooling_kernel_size),
        )
        check_agreement("the patch and pooling sizes", sizes, wanted)
        self._patch, self._patches = processor.patch, processor.most_tokens * processor.pool**2
        self.stand_in_id = text.pad_token_id
        self._tower = self._load(_vision_model(config), "vision_tower")
        self._projector = self._load(Gemma4MultimodalEmbedder(vision, text), "embed_vision")

    def sees_ahead(self, layer: CachedLayer) -> bool:
        return self.processor.bidirectional and layer.window > 0

    def _encode(self, image: Tensor) -> Tensor:
        patch = self._patch
        rows, columns = image.shape[1] // patch, image.shape[2] // patch
        patches = image.view(3, rows, patch, columns, patch).permute(1, 3, 2, 4, 0)
        numbers = torch.arange(rows * columns, device=image.device)
        places = torch.stack([numbers % columns, numbers // columns], 1)
        padding = 0, 0, 0, self._patches - len(numbers)
        output = self._tower(
            pixel_values=F.pad(patches.reshape(len(numbers), -1), padding)[None],
            pixel_position_ids=F.pad(places, padding, value=-1)[None],
        )
        embeddings: Tensor = self._projector(output.last_hidden_state)
        return embeddings


_TOWERS: dict[type[ImageProcessor], type[Tower]] = {
    Gemma3Processor: Gemma3Tower,
    Gemma4Processor: Gemma4Tower,
    Idefics3Processor: Idefics3Tower,
    PixtralProcessor: PixtralTower,
    QwenProcessor: QwenTower,
}


def build_tower(folder: Path, processor: ImageProcessor, checkpoint: Checkpoint, ops: Ops) -> Tower:
    logs: Any = transformers.logging
    verbosity = logs.get_verbosity()
    logs.set_verbosity_error()  # it warns about the text model's settings, which it does not run
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with no_init_weights():
            return _TOWERS[type(processor)](config, processor, checkpoint, ops)
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # its checks of a config raise many types
        raise StartupError(f"transformers cannot build it: {first_line(error)}") from None
    finally:
        logs.set_verbosity(verbosity)


def _vision_model(config: Any) -> Any:
    auto: Any = transformers.AutoModel
    return auto.from_config(config.vision_config, attn_implementation="sdpa", dtype=torch.float32)
