"""The encoder-only transformer: every token sees all of its text, and norms follow each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..loading.pooling import HeadActivation
from ..loading.weights import Weights
from ..ops.base import Heads, Norm, ScoreBias, Scoring
from ..ops.tiles import unroll
from ..sharding.layers import Projection, column_parallel, row_parallel
from ..sharding.partition import head_share, scaled
from .base import CachedLayer, Model
from .batch import Batch
from .layers.mlp import Mlp
from .positions import distance_buckets
from .spec import MlpSpec

# MPNet's code has these two fixed, however many rows its table has.
_DISTANCE_BUCKETS, _MAX_DISTANCE = 32, 128


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    vocab_size: int
    positions: int  # rows of their table
    padding_id: int | None = None  # if set, positions count on from it, and skip that token
    token_types: int
    hidden_size: int
    heads: int
    layers: int
    norm_eps: float
    distance_buckets: int = 0  # rows of a bias for attention's scores

    prefix: str  # may be absent from the checkpoint
    layer: str  # {} stands for the index
    qkv: tuple[str, str, str]
    out: str
    norms: tuple[str, str]  # after attention, and after the MLP
    mlp: MlpSpec
    classifier: tuple[tuple[str, HeadActivation], ...]  # a cross-encoder's linear layers
    other_heads: tuple[str, ...]  # modules that change no hidden state

    @property
    def max_positions(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)


def _norm(spec: EncoderSpec, weights: Weights, name: str) -> Norm:
    parts = ("gamma", "beta") if weights.has(f"{name}.gamma") else ("weight", "bias")
    weight, bias = (weights.whole(f"{name}.{part}", spec.hidden_size) for part in parts)
    return Norm(weight, bias, spec.norm_eps)


class _Layer:
    def __init__(self, spec: EncoderSpec, weights: Weights, path: str, heads: range) -> None:
        self._ops, self._group, width = weights.ops, weights.group, spec.hidden_size
        share = scaled(heads, width // spec.heads)
        *qkv, out = (Projection(path + name, width, width, True) for name in (*spec.qkv, spec.out))
        self._qkv = column_parallel(weights, [(part, share) for part in qkv])
        self._out = row_parallel(weights, weights.group, out, share)
        self._mlp = Mlp(spec.mlp, weights, path, width)
        self._norms = [_norm(spec, weights, path + name) for name in spec.norms]

    def __call__(self, x: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        ops, all_reduce, (cache,) = self._ops, self._group.sum, batch.caches
        queries = ops.rotate_and_cache(self._qkv(x), cache.blocks, batch.positions, cache.slots)
        attended = cache.attention(queries, cache.blocks, batch.positions, scoring)
        x, _ = ops.norm(all_reduce(self._out(attended)), x, self._norms[0])
        return ops.norm(all_reduce(self._mlp(x)), x, self._norms[1])[0]


class TextEncoder(Model):
    """No key outlives its layer, so all layers take turns with one layer's cache."""

    is_causal = False

    def __init__(self, spec: EncoderSpec, weights: Weights, max_tokens: int) -> None:
        self._spec, self._ops, group, width = spec, weights.ops, weights.group, spec.hidden_size
        heads = head_share(spec.heads, spec.heads, group.size, group.rank).query
        self.cached_layers = [CachedLayer(Heads(len(heads), len(heads), width // spec.heads))]
        self._words = weights.embedding("embeddings.word_embeddings", spec.vocab_size, width)
        # A row for each token type and position, with the sum of their embeddings.
        table = weights.whole("embeddings.position_embeddings.weight", spec.positions, width)
        if spec.token_types:
            name = "embeddings.token_type_embeddings.weight"
            table = (weights.whole(name, spec.token_types, width)[:, None] + table).flatten(0, 1)
        self._places = table
        self._rows = torch.zeros(max_tokens, dtype=torch.int32, device=table.device)
        self._embedding_norm = _norm(spec, weights, "embeddings.LayerNorm")
        self._layers = [
            _Layer(spec, weights, spec.layer.format(index), heads)
            for index in weights.each_layer(spec.layers)
        ]
        bias = None
        if spec.distance_buckets:
            name = "encoder.relative_attention_bias.weight"
            table = weights.whole(name, spec.distance_buckets, spec.heads, dtype=torch.float32)
            buckets = distance_buckets(_DISTANCE_BUCKETS, _MAX_DISTANCE, both_ways=True)
            values = table[buckets.to(table.device), heads.start : heads.stop]
            bias = ScoreBias("table", values.T.contiguous())
        self._scoring = Scoring((width // spec.heads) ** -0.5, bias=bias)
        for module in spec.other_heads:
            weights.skip(module)

    def plan(self, texts: Sequence[list[int]], pair_starts: Sequence[int]) -> None:
        """For the next batch. A text that is no pair has a start of 0."""
        spec, lengths = self._spec, np.array(list(map(len, texts)), np.int32)
        owners, positions = unroll(lengths)
        rows = positions
        if spec.padding_id is not None:
            counts = np.fromiter(chain.from_iterable(texts), np.int32) != spec.padding_id
            so_far = counts.cumsum()
            before_text = (so_far - counts)[lengths.cumsum() - lengths]
            rows = (so_far - before_text[owners]) * counts + spec.padding_id
        if spec.token_types > 1:
            starts = np.array(pair_starts)[owners]
            rows = rows + ((starts > 0) & (positions >= starts)) * spec.positions
        self._ops.upload(rows.astype(np.int32), self._rows)

    def __call__(self, batch: Batch) -> Tensor:
        places = self._ops.take(self._places, self._rows[: len(batch.token_ids)])
        x, _ = self._ops.norm(self._words.embed(batch.token_ids), places, self._embedding_norm)
        for layer in self._layers:
            x = layer(x, batch, self._scoring)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("an encoder's hidden states are pooled")
