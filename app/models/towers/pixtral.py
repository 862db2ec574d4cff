"""The tower of Mistral 3."""

from torch import Tensor

from ...loading.model_config import ModelConfig
from ...vision.families import PixtralProcessor
from ..spec import ModelSpec
from .base import Tower, check_agreement
from .layers import (
    Block,
    Rotary,
    Step,
    TowerWeights,
    activation,
    chain,
    frequencies,
    gated,
    patches,
    places,
    projecting,
)

_EPS = 1e-5


class PixtralTower(Tower):
    def _build(
        self,
        config: ModelConfig,
        text: ModelSpec,
        processor: PixtralProcessor,
        weights: TowerWeights,
    ) -> None:
        vision = config.section("vision_config")
        patch = vision.size("patch_size", default=16)
        merge = config.size("spatial_merge_size", default=2)
        check_agreement("a token's side", processor.cell, patch * merge)
        width = vision.size("hidden_size", default=1024)
        inner = vision.size("intermediate_size", default=4096)
        head_size = width // vision.size("num_attention_heads", default=16)

        def linear(name: str, *shape: int) -> Step:
            return weights.linear(name, *shape, bias=False)

        def block(name: str) -> Block:
            *qkv, output = (linear(f"{name}.attention.{x}_proj", width, width) for x in "qkvo")
            gate, up = (
                linear(f"{name}.feed_forward.{x}_proj", inner, width) for x in ("gate", "up")
            )
            mlp = chain(
                weights.rms_norm(f"{name}.ffn_norm", width, _EPS),
                gated(gate, activation(vision, "hidden_act", "gelu"), up),
                linear(f"{name}.feed_forward.down_proj", width, inner),
            )
            norm = weights.rms_norm(f"{name}.attention_norm", width, _EPS)
            return Block(projecting(norm, head_size, *qkv), output, mlp)

        self._embed = chain(
            lambda image: patches(image, patch),
            linear("vision_tower.patch_conv", width, 3, patch, patch),
            weights.rms_norm("vision_tower.ln_pre", width, _EPS),
        )
        # Rows and columns take turns at the frequencies.
        by_axis = frequencies(vision, head_size // 2, 10000).view(-1, 2).T
        self._frequencies = by_axis.to(self._mean.device)
        count = vision.size("num_hidden_layers", default=24)
        if (last := config.values.get("vision_feature_layer", -1)) not in range(-count, count + 1):
            config.refuse("vision_feature_layer", last)
        names = weights.layers("vision_tower.transformer.layers", count)
        self._blocks = list(map(block, names[: last % (count + 1)]))

        name, bias = "multi_modal_projector", config.flag("multimodal_projector_bias")
        self._project = chain(
            weights.rms_norm(f"{name}.norm", width, text.norm_eps),
            lambda x: patches(x, merge),
            linear(f"{name}.patch_merger.merging_layer", width, width * merge**2),
            weights.linear(f"{name}.linear_1", self.width, width, bias=bias),
            activation(config, "projector_hidden_act", "gelu"),
            weights.linear(f"{name}.linear_2", self.width, self.width, bias=bias),
        )

    def _encode(self, image: Tensor) -> Tensor:
        x = self._embed(image)
        rotary = Rotary((places(x) * self._frequencies).flatten(2)[:, :, None])
        for block in self._blocks:
            x = block(x, rotary)
        return self._project(x)
