"""The one decoder-only transformer. A ModelSpec makes it any of the families."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loading.weights import Weights
from ..ops.base import Activation, Heads, Norm, ScoreBias, Scoring
from ..sharding.layers import Outputs, Projection, column_parallel, row_parallel
from ..sharding.partition import HeadShare, feature_share, head_share, scaled
from .batch import Batch
from .positions import alibi_slopes
from .spec import ModelSpec


class Mlp:
    """Returns this rank's term of the output."""

    def __init__(
        self, weights: Weights, ups: list[Projection], down: Projection, activation: Activation
    ) -> None:
        group = weights.group
        features = feature_share(down.inputs, group.size, group.rank)
        up = column_parallel(weights, [(projection, features) for projection in ups])
        self.up = weights.ops.activated(up, activation, gated=len(ups) == 2)
        self.down = row_parallel(weights, group, down, features)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))


@dataclass(frozen=True)
class _Shared:
    """What all layers of one decoder have in common."""

    spec: ModelSpec
    heads: HeadShare
    rope: Tensor | None
    bias: ScoreBias | None


class Layer:
    def __init__(self, shared: _Shared, weights: Weights, index: int) -> None:
        spec, names = shared.spec, shared.spec.names
        path = names.layer.format(index)
        self.ops, self.group, self.index = weights.ops, weights.group, index
        self.rope, self.parallel = shared.rope, spec.parallel_residual

        def projection(name: str, outputs: int, inputs: int, bias: bool) -> Projection:
            return Projection(path + name, outputs, inputs, bias, spec.transposed)

        self.attention_norm = _norm(spec, weights, path + names.attention_norm)
        self.qkv = column_parallel(weights, _qkv_outputs(spec, path, shared.heads))
        self.qk_norms = None
        if names.qk_norms:
            q, k = (weights.norm(path + n, spec.head_dim, spec.norm_eps) for n in names.qk_norms)
            self.qk_norms = q, k
        self.scoring = Scoring(
            spec.attention_scales[index] if spec.attention_scales else spec.head_dim**-0.5,
            spec.windows[index] if spec.windows else 0,
            shared.bias,
        )
        out = projection(names.attention_out, spec.width, spec.heads * spec.head_dim, spec.out_bias)
        self.out = row_parallel(weights, self.group, out, scaled(shared.heads.query, spec.head_dim))

        self.mlp_norm = _norm(spec, weights, path + names.mlp_norm) if names.mlp_norm else None
        ups = [projection(name, spec.mlp_width, spec.width, spec.mlp_bias) for name in names.mlp_in]
        down = projection(names.mlp_out, spec.width, spec.mlp_width, spec.mlp_bias)
        self.mlp = Mlp(weights, ups, down, spec.activation)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The layer's input is x + residual, and so is its output; the next norm adds them."""
        x, residual = self.ops.norm(x, residual, self.attention_norm)
        return self.finish(self.attend(x, batch), residual, x)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        cache = batch.cache[self.index]
        queries = self.ops.rotate_and_cache(
            self.qkv(x), cache, batch.positions, batch.slots, self.rope, self.qk_norms
        )
        return batch.attention(queries, cache, batch.positions, self.scoring)

    def finish(
        self, attended: Tensor, residual: Tensor, normed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The part in which tokens no longer see each other. `normed` is what attention read."""
        x = self.out(attended)
        if self.parallel:
            if self.mlp_norm or normed is None:
                normed, _ = self.ops.norm(residual, None, self.mlp_norm or self.attention_norm)
            return self.group.sum(x + self.mlp(normed)), residual
        assert self.mlp_norm
        x, residual = self.ops.norm(self.group.sum(x), residual, self.mlp_norm)
        return self.group.sum(self.mlp(x)), residual


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, max_len: int) -> None:
        names, group, device = spec.names, weights.group, weights.ops.device
        share = head_share(spec.heads, spec.kv_heads, group.size, group.rank)
        self.ops = weights.ops
        self.heads = Heads(len(share.query), len(share.kv), spec.head_dim)
        self.cached_layers = spec.layers

        self.vocabulary = weights.vocabulary(
            names.embedding, names.head, spec.vocab_size, spec.width, spec.tied_head
        )
        self.position_embedding = self.embedding_norm = bias = None
        if name := names.position_embedding:
            self.position_embedding = weights.whole(
                f"{name}.weight", spec.max_positions, spec.width
            )
        if name := names.embedding_norm:
            self.embedding_norm = _norm(spec, weights, name)
        if spec.alibi:
            slopes = alibi_slopes(spec.heads)[share.query.start : share.query.stop].to(device)
            bias = ScoreBias(spec.alibi, slopes)
        shared = _Shared(spec, share, spec.rope.table(max_len, device) if spec.rope else None, bias)
        self.layers = [Layer(shared, weights, index) for index in weights.each_layer(spec.layers)]
        self.final_norm = _norm(spec, weights, names.final_norm)

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.vocabulary.embed(token_ids)
        if self.position_embedding is not None:
            x = x + F.embedding(positions, self.position_embedding)
        return self.ops.norm(x, None, self.embedding_norm)[0] if self.embedding_norm else x

    def __call__(self, batch: Batch) -> Tensor:
        """Stops after the last attention: the rest matters only to tokens that need logits."""
        x, residual = self.embed(batch.token_ids, batch.positions), None
        *layers, last = self.layers
        for layer in layers:
            x, residual = layer(x, residual, batch)
        x, residual = self.ops.norm(x, residual, last.attention_norm)
        return torch.cat([last.attend(x, batch), residual], 1)

    def predict(self, states: Tensor) -> Tensor:
        """Logits for any rows of a pass's result, which it may overwrite."""
        attended, residual = states.tensor_split([self.heads.query * self.heads.dim], 1)
        return self.logits(*self.layers[-1].finish(attended.contiguous(), residual.contiguous()))

    def logits(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """From the last layer's output."""
        return self.vocabulary.logits(self.ops.norm(x, residual, self.final_norm)[0])


def _norm(spec: ModelSpec, weights: Weights, name: str) -> Norm:
    return weights.norm(name, spec.width, spec.norm_eps, centered=spec.norm == "layer")


def _qkv_outputs(spec: ModelSpec, path: str, share: HeadShare) -> list[Outputs]:
    """Where this rank's query, key and value heads lie in the checkpoint, in that order."""
    heads, kv_heads, group = spec.heads, spec.kv_heads, spec.heads // spec.kv_heads
    sizes = {1: [heads + 2 * kv_heads], 2: [heads, 2 * kv_heads], 3: [heads, kv_heads, kv_heads]}
    stored: list[Outputs] = []  # every head of the modules, as if they were stacked
    for name, count in zip(spec.names.qkv, sizes[len(spec.names.qkv)], strict=True):
        outputs = count * spec.head_dim
        module = Projection(path + name, outputs, spec.width, spec.qkv_bias, spec.transposed)
        stored += [(module, scaled(range(at, at + 1), spec.head_dim)) for at in range(count)]
    if spec.qkv_interleaved:
        queries = [head + 2 * (head // group) for head in share.query]
        keys = [head * (group + 2) + group for head in share.kv]
        values = [key + 1 for key in keys]
    else:
        queries, keys = list(share.query), [heads + head for head in share.kv]
        values = [key + kv_heads for key in keys]
    return [stored[head] for head in queries + keys + values]
