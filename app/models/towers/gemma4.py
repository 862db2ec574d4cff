"""The tower of Gemma 4."""

import torch.nn.functional as F
from torch import Tensor

from ...loading.model_config import ModelConfig
from ...vision.families import Gemma4Processor
from ..base import CachedLayer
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
    places,
    projecting,
    squares,
)


class Gemma4Tower(Tower):
    def _build(
        self,
        config: ModelConfig,
        text: ModelSpec,
        processor: Gemma4Processor,
        weights: TowerWeights,
    ) -> None:
        vision = config.section("vision_config")
        self._patch = patch = vision.size("patch_size", default=16)
        self._pool = pool = vision.size("pooling_kernel_size", default=3)
        sizes = processor.patch, processor.pool
        check_agreement("the patch and pooling sizes", sizes, (patch, pool))
        self.stand_in_id = config.text_config().values.get("pad_token_id") or 0
        self._eps = eps = vision.number("rms_norm_eps", default=1e-6)
        width = vision.size("hidden_size", default=768)

        first, reach = (
            "vision_tower.patch_embedder",
            vision.size("position_embedding_size", default=10240),
        )
        if processor.most_tokens * pool > reach:  # an image may be one token high
            vision.refuse("position_embedding_size", reach)
        self._embed = weights.linear(f"{first}.input_proj", width, 3 * patch**2, bias=False)
        self._positions = weights.tensor(f"{first}.position_embedding_table", 2, reach, width)
        pairs = vision.size("head_dim", default=64) // 4
        self._frequencies = frequencies(vision, pairs, 100).to(self._positions.device)
        count = vision.size("num_hidden_layers", default=16)
        names = weights.layers("vision_tower.encoder.layers", count)
        self._blocks = [_block(vision, weights, name, width, eps) for name in names]
        self._standard = [
            weights.tensor(f"vision_tower.std_{name}", width)
            for name in ("bias", "scale")
            if vision.flag("standardize")
        ]
        name = "embed_vision.embedding_projection"
        self._project = weights.linear(name, self.width, width, bias=False)

    def sees_ahead(self, layer: CachedLayer) -> bool:
        return self.processor.bidirectional and layer.window > 0

    def _encode(self, image: Tensor) -> Tensor:
        x = self._embed(2 * (squares(image, self._patch).flatten(2) - 0.5))
        rows, columns, width = x.shape
        x = x + (self._positions[0, :columns] + self._positions[1, :rows, None])
        rotary = Rotary(places(x).flip(2) * self._frequencies)
        for block in self._blocks:
            x = block(x, rotary)
        x = squares(x, self._pool).float().mean((2, 3)) * width**0.5  # beyond float16's range
        if self._standard:
            x = (x - self._standard[0]) * self._standard[1]
        return self._project(F.rms_norm(x, [width], eps=self._eps).to(image.dtype))


def _block(vision: ModelConfig, weights: TowerWeights, name: str, width: int, eps: float) -> Block:
    inner = vision.size("intermediate_size", default=3072)
    head_size = vision.size("head_dim", default=64)
    queries = head_size * vision.size("num_attention_heads", default=12)
    keys = head_size * vision.size("num_key_value_heads", default=12)

    def norm(part: str, size: int = width) -> Step:
        return weights.rms_norm(f"{name}.{part}", size, eps)

    def linear(part: str, outputs: int, inputs: int) -> Step:
        def clamp(side: str) -> Step:
            low, high = (weights.tensor(f"{name}.{part}.{side}_{end}") for end in ("min", "max"))
            return lambda x: x.clamp(low, high)

        plain = weights.linear(f"{name}.{part}.linear", outputs, inputs, bias=False)
        clipped = vision.flag("use_clipped_linears")
        return chain(clamp("input"), plain, clamp("output")) if clipped else plain

    sizes = {"q": queries, "k": keys, "v": keys}
    qkv = (linear(f"self_attn.{x}_proj", size, width) for x, size in sizes.items())
    split = projecting(norm("input_layernorm"), head_size, *qkv)
    query_norm, key_norm = (norm(f"self_attn.{x}_norm", head_size) for x in "qk")

    def project(x: Tensor) -> tuple[Tensor, ...]:
        q, k, v = split(x)
        return query_norm(q), key_norm(k), F.rms_norm(v, [head_size], eps=eps)

    output = chain(linear("self_attn.o_proj", width, queries), norm("post_attention_layernorm"))
    gate, up = (linear(f"mlp.{x}_proj", inner, width) for x in ("gate", "up"))
    mlp = chain(
        norm("pre_feedforward_layernorm"),
        gated(gate, activation(vision, "hidden_activation", "gelu_pytorch_tanh"), up),
        linear("mlp.down_proj", width, inner),
        norm("post_feedforward_layernorm"),
    )
    return Block(project, output, mlp, scale=1.0)
