"""The tower of Qwen3-VL and Qwen3.5."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import StartupError
from ...loading.model_config import ModelConfig
from ...vision.families import QwenProcessor
from ..spec import ModelSpec
from .base import Tower, check_agreement
from .layers import (
    Block,
    Rotary,
    Step,
    TowerWeights,
    chain,
    frequencies,
    places,
    plain_mlp,
    squares,
)

_EPS = 1e-6


class QwenTower(Tower):
    def _build(
        self, config: ModelConfig, text: ModelSpec, processor: QwenProcessor, weights: TowerWeights
    ) -> None:
        vision, is_vl = config.section("vision_config"), config.text("model_type") == "qwen3_vl"
        self._patch = patch = vision.size("patch_size", default=16)
        self._frames = frames = vision.size("temporal_patch_size", default=2)
        merge = vision.size("spatial_merge_size", default=2)
        sizes = processor.patch, processor.merge, processor.frames
        check_agreement("the patch, merge and frame sizes", sizes, (patch, merge, frames))
        width = vision.size("hidden_size", default=1152)
        inner, merged = vision.size("intermediate_size", default=4304), width * merge**2
        head_size = width // vision.size("num_heads", default=16)

        def block(name: str) -> Block:
            norm = weights.layer_norm(f"{name}.norm1", width, _EPS)
            qkv = chain(norm, weights.linear(f"{name}.attn.qkv", 3 * width, width))
            mlp_norm = weights.layer_norm(f"{name}.norm2", width, _EPS)
            mlp = plain_mlp(vision, weights, mlp_norm, f"{name}.mlp.linear_fc", width, inner)
            output = weights.linear(f"{name}.attn.proj", width, width)
            return Block(lambda x: qkv(x).unflatten(-1, (3, -1, head_size)).unbind(2), output, mlp)

        def merger(name: str, norm_size: int) -> Step:
            norm = weights.layer_norm(f"{name}.norm", norm_size, _EPS)
            return chain(
                lambda x: squares(x, merge).flatten(2).unflatten(2, (-1, norm_size)),
                lambda x: norm(x).flatten(2),
                weights.linear(f"{name}.linear_fc1", merged, merged),
                F.gelu,
                weights.linear(f"{name}.linear_fc2", self.width, merged),
            )

        self._embed = weights.linear("visual.patch_embed.proj", width, 3, frames, patch, patch)
        side = math.isqrt(vision.size("num_position_embeddings", default=2304))
        table = weights.tensor("visual.pos_embed.weight", side * side, width)
        self._positions = table.view(1, side, side, width).movedim(-1, 1)
        self._frequencies = frequencies(vision, head_size // 4, 10000).to(table.device)
        names = weights.layers("visual.blocks", vision.size("depth", default=27))
        self._blocks, self._merger = list(map(block, names)), merger("visual.merger", width)

        taps = vision.values.get("deepstack_visual_indexes", [8, 16, 24]) if is_vl else []
        if not isinstance(taps, list) or any(tap not in range(len(names)) for tap in taps):
            vision.refuse("deepstack_visual_indexes", taps)
        self._deepstack = {
            tap: merger(f"visual.deepstack_merger_list.{at}", merged) for at, tap in enumerate(taps)
        }
        self.depth = 1 + len(self._deepstack)
        if self.depth > len(text.layers):
            raise StartupError("Its deepstack reaches the text model's last layer.")
        own = config.text_config()
        rope = own.section("rope_parameters").values | own.section("rope_scaling").values
        self.rope_sections = rope.get("mrope_section", [24, 20, 20] if is_vl else [11, 11, 10])

    def _encode(self, image: Tensor) -> Tensor:
        still = squares(image, self._patch).movedim(-1, 2)[:, :, :, None]
        x = self._embed(still.expand(-1, -1, -1, self._frames, -1, -1).flatten(2))  # as a video
        stretched = F.interpolate(
            self._positions.float(), x.shape[:2], mode="bilinear", align_corners=True
        )
        x = x + stretched[0].movedim(0, -1).to(x.dtype)
        rotary, deeper = Rotary((places(x) * self._frequencies).flatten(2)[:, :, None]), []
        for index, block in enumerate(self._blocks):
            x = block(x, rotary)
            if merger := self._deepstack.get(index):
                deeper.append(merger(x))
        return torch.cat([self._merger(x), *deeper], -1)
