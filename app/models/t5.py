"""T5. Cross-attention's keys and values live in the paged cache, under the source's blocks."""

from collections.abc import Sequence

from torch import Tensor

from ..loading.weights import Weights
from ..ops.base import Heads, ScoreBias, Scoring
from ..sharding.layers import Linear, Projection, column_parallel, row_parallel
from ..sharding.partition import head_share, scaled
from .base import CachedLayer, Model
from .batch import Batch, LayerCache
from .layers.mlp import Mlp
from .positions import distance_buckets
from .spec import T5Spec

_UNSCALED = Scoring(1.0)


class _Attention:
    """The weights of one attention sublayer; `inputs` groups its projections into matmuls."""

    def __init__(self, spec: T5Spec, weights: Weights, path: str, name: str, *inputs: str) -> None:
        group, inner = weights.group, spec.heads * spec.head_dim
        share = scaled(
            head_share(spec.heads, spec.heads, group.size, group.rank).query, spec.head_dim
        )

        def linear(letters: str) -> Linear:
            parts = [
                Projection(f"{path}.{name}.{letter}", inner, spec.hidden_size) for letter in letters
            ]
            return column_parallel(weights, [(part, share) for part in parts])

        self.norm = weights.norm(f"{path}.layer_norm", spec.hidden_size, spec.norm_eps)
        self.inputs = {letters: linear(letters) for letters in inputs}
        self.out = row_parallel(
            weights, group, Projection(f"{path}.{name}.o", spec.hidden_size, inner), share
        )


class _Block:
    def __init__(self, spec: T5Spec, weights: Weights, path: str, decodes: bool) -> None:
        self.ops, self.group = weights.ops, weights.group
        self.own = _Attention(spec, weights, f"{path}.0", "SelfAttention", "qkv")
        self.cross = None
        if decodes:
            self.cross = _Attention(spec, weights, f"{path}.1", "EncDecAttention", "q", "kv")
        path = f"{path}.{1 + decodes}"
        self.mlp_norm = weights.norm(f"{path}.layer_norm", spec.hidden_size, spec.norm_eps)
        self.mlp = Mlp(spec.mlp, weights, f"{path}.", spec.hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, layer: LayerCache, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        ops, total, positions = self.ops, self.group.sum, batch.positions
        cache, slots, attention, _ = layer
        x, residual = ops.norm(x, residual, self.own.norm)
        queries = ops.rotate_and_cache(self.own.inputs["qkv"](x), cache, positions, slots)
        x = total(self.own.out(attention(queries, cache, positions, scoring)))
        if self.cross:
            assert batch.cross_attention
            x, residual = ops.norm(x, residual, self.cross.norm)
            queries = self.cross.inputs["q"](x)
            x = total(self.cross.out(batch.cross_attention(queries, cache, positions, _UNSCALED)))
        x, residual = ops.norm(x, residual, self.mlp_norm)
        return total(self.mlp(x)), residual


class _Stack:
    def __init__(self, spec: T5Spec, weights: Weights, name: str, layers: int) -> None:
        decodes, group = name == "decoder", weights.group
        self.ops = weights.ops
        self.blocks = [
            _Block(spec, weights, f"{name}.block.{index}.layer", decodes)
            for index in weights.each_layer(layers, f"Loading the {name}")
        ]
        self.final_norm = weights.norm(f"{name}.final_layer_norm", spec.hidden_size, spec.norm_eps)
        table_name = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = weights.whole(table_name, spec.distance_buckets, spec.heads)
        buckets = distance_buckets(spec.distance_buckets, spec.max_distance, both_ways=not decodes)
        heads = head_share(spec.heads, spec.heads, group.size, group.rank).query
        bias = table[buckets.to(table.device), heads.start : heads.stop].T.float().contiguous()
        self.scoring = Scoring(1.0, bias=ScoreBias("table", bias))

    def __call__(self, x: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        residual = None
        for block, cache in zip(self.blocks, caches, strict=True):
            x, residual = block(x, residual, batch, cache, self.scoring)
        return self.ops.norm(x, residual, self.final_norm)[0]


class T5(Model):
    has_encoder = True

    def __init__(self, spec: T5Spec, weights: Weights) -> None:
        heads = len(
            head_share(spec.heads, spec.heads, weights.group.size, weights.group.rank).query
        )
        self.ops = weights.ops
        self.cached_layers = [CachedLayer(Heads(heads, heads, spec.head_dim))] * spec.decoder_layers
        self.decoder_start = spec.decoder_start
        self._output_scale = spec.hidden_size**-0.5 if spec.scales_output else None
        aliases = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
        embedding = next((name for name in aliases if weights.has(f"{name}.weight")), "shared")
        self._vocabulary = weights.vocabulary(
            embedding, "lm_head", spec.vocab_size, spec.hidden_size, spec.tied_head
        )
        self._encoder = _Stack(spec, weights, "encoder", spec.encoder_layers)
        self._decoder = _Stack(spec, weights, "decoder", spec.decoder_layers)

    def encode(self, batch: Batch) -> Tensor:
        """Fill the source's blocks with every decoder layer's cross-attention keys and values."""
        # Until then the blocks are free, so each encoder layer keeps its own keys there.
        scratch = [batch.caches[0]] * len(self._encoder.blocks)
        encoded = self._encoder(self._vocabulary.embed(batch.token_ids), batch, scratch)
        for block, cache in zip(self._decoder.blocks, batch.caches, strict=True):
            assert block.cross
            entries = block.cross.inputs["kv"](encoded)
            self.ops.rotate_and_cache(entries, cache.blocks, batch.positions, cache.slots)
        return encoded

    def __call__(self, batch: Batch) -> Tensor:
        return self._decoder(self._vocabulary.embed(batch.token_ids), batch, batch.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(
            hidden * self._output_scale if self._output_scale else hidden
        )
