"""SigLIP, and the two families that put a projector after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...loading.model_config import ModelConfig
from ...vision.families import Gemma3Processor, Idefics3Processor
from ..spec import ModelSpec
from .base import Tower, check_agreement
from .layers import Block, TowerWeights, chain, patches, plain_mlp, projecting, squares


class Siglip:
    def __init__(self, vision: ModelConfig, weights: TowerWeights, path: str) -> None:
        self.width = width = vision.size("hidden_size")
        self.eps = eps = vision.number("layer_norm_eps", default=1e-6)
        self.patch = patch = vision.size("patch_size")
        self.image_size = vision.size("image_size", default=224)
        self.side = side = self.image_size // patch
        inner = vision.size("intermediate_size", default=3072)
        head_size = width // vision.size("num_attention_heads")

        def block(name: str) -> Block:
            *qkv, output = (
                weights.linear(f"{name}.self_attn.{part}_proj", width, width)
                for part in ("q", "k", "v", "out")
            )
            mlp_norm = weights.layer_norm(f"{name}.layer_norm2", width, eps)
            mlp = plain_mlp(vision, weights, mlp_norm, f"{name}.mlp.fc", width, inner)
            norm = weights.layer_norm(f"{name}.layer_norm1", width, eps)
            return Block(projecting(norm, head_size, *qkv), output, mlp)

        first = f"{path}.embeddings"
        self._embed = weights.linear(f"{first}.patch_embedding", width, 3, patch, patch)
        table = weights.tensor(f"{first}.position_embedding.weight", side * side, width)
        self._positions = table.view(side, side, width)
        names = weights.layers(
            f"{path}.encoder.layers", vision.size("num_hidden_layers", default=12)
        )
        last_norm = weights.layer_norm(f"{path}.post_layernorm", width, eps)
        self._layers = chain(*map(block, names), last_norm)

    def __call__(self, image: Tensor) -> Tensor:
        """Takes a square. One of another size than the model's has the nearest positions."""
        x = self._embed(patches(image, self.patch))
        nearest = torch.arange(len(x), device=x.device) * self.side // len(x)
        return self._layers(x + self._positions[nearest[:, None], nearest])


class Idefics3Tower(Tower):
    def _build(
        self,
        config: ModelConfig,
        text: ModelSpec,
        processor: Idefics3Processor,
        weights: TowerWeights,
    ) -> None:
        usual = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        vision = config.section("vision_config").with_defaults(usual)
        self._merge = merge = config.size("scale_factor", default=2)
        tokens = (processor.side / vision.size("patch_size") / merge) ** 2
        check_agreement("a tile's tokens", processor.tile_tokens, tokens)
        self._siglip = Siglip(vision, weights, "vision_model")
        name, inputs = "connector.modality_projection.proj", self._siglip.width * merge**2
        self._project = weights.linear(name, self.width, inputs, bias=False)

    def _encode(self, image: Tensor) -> Tensor:
        return self._project(squares(self._siglip(image), self._merge).flatten(2))


class Gemma3Tower(Tower):
    def _build(
        self,
        config: ModelConfig,
        text: ModelSpec,
        processor: Gemma3Processor,
        weights: TowerWeights,
    ) -> None:
        usual = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
        vision, path = config.section("vision_config").with_defaults(usual), "vision_tower"
        if weights.has(f"{path}.vision_model.post_layernorm.weight"):
            path += ".vision_model"
        self._siglip = siglip = Siglip(vision, weights, path)
        tokens = config.size("mm_tokens_per_image", default=256)
        self._pool = max(int(siglip.side / tokens**0.5), 1)
        check_agreement("an image's size", processor.size, (siglip.image_size,) * 2)
        for made in tokens, (siglip.side / self._pool) ** 2:
            check_agreement("an image's tokens", processor.most_tokens, made)
        name = "multi_modal_projector.mm_{}weight".format
        self._norm_offset = weights.tensor(name("soft_emb_norm."), siglip.width)
        self._projection = weights.tensor(name("input_projection_"), siglip.width, self.width)

    def _encode(self, image: Tensor) -> Tensor:
        siglip = self._siglip
        pooled = squares(siglip(image), self._pool).float().mean((2, 3))
        normed = F.rms_norm(pooled, [siglip.width], 1 + self._norm_offset.float(), siglip.eps)
        return normed.to(image.dtype) @ self._projection
