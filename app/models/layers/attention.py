"""Self-attention over the paged cache."""

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...ops.base import Heads, ScoreBias, Scoring
from ...sharding.layers import Outputs, Projection, column_parallel, row_parallel
from ...sharding.partition import HeadShare, head_share, scaled
from ..base import CachedLayer
from ..batch import LayerCache
from ..positions import alibi_slopes
from ..spec import AttentionSpec, ModelSpec


class SelfAttention:
    def __init__(
        self,
        spec: AttentionSpec,
        model: ModelSpec,
        weights: Weights,
        path: str,
        rope: Tensor | None,
    ) -> None:
        self._ops, self._rope, group, dim = weights.ops, rope, weights.group, spec.head_dim
        share = head_share(spec.heads, spec.kv_heads, group.size, group.rank)
        self.cached = CachedLayer(Heads(len(share.query), len(share.kv), dim), spec.window)
        self._qkv = column_parallel(weights, _qkv_outputs(spec, model.hidden_size, path, share))
        self._qk_norms = bias = sinks = None
        if spec.qk_norms:
            q, k = (weights.norm(path + name, dim, model.norm_eps) for name in spec.qk_norms)
            self._qk_norms = q, k
        if spec.alibi:
            slopes = alibi_slopes(spec.heads)[share.query.start : share.query.stop]
            bias = ScoreBias(spec.alibi, slopes.to(self._ops.device))
        if spec.sinks:
            sinks = weights.whole(path + spec.sinks, spec.heads, dtype=torch.float32)
            sinks = sinks[share.query.start : share.query.stop].clone()
        self._scoring = Scoring(spec.scale or dim**-0.5, spec.window, bias, sinks)
        out = Projection(
            path + spec.out, model.hidden_size, spec.heads * dim, spec.out_bias, spec.transposed
        )
        self.out = row_parallel(weights, group, out, scaled(share.query, dim))

    def __call__(self, x: Tensor, positions: Tensor, cache: LayerCache) -> Tensor:
        """The heads' outputs, for `out`."""
        queries = self._ops.rotate_and_cache(
            self._qkv(x), cache.blocks, positions, cache.slots, self._rope, self._qk_norms
        )
        return cache.attention(queries, cache.blocks, positions, self._scoring)


def _qkv_outputs(spec: AttentionSpec, inputs: int, path: str, share: HeadShare) -> list[Outputs]:
    """Where this rank's query, key and value heads lie in the checkpoint, in that order."""
    heads, kv_heads, group = spec.heads, spec.kv_heads, spec.heads // spec.kv_heads
    sizes = {1: [heads + 2 * kv_heads], 2: [heads, 2 * kv_heads], 3: [heads, kv_heads, kv_heads]}
    stored: list[Outputs] = []  # every head of the modules, as if they were stacked
    for name, count in zip(spec.qkv, sizes[len(spec.qkv)], strict=True):
        outputs = count * spec.head_dim
        module = Projection(path + name, outputs, inputs, spec.qkv_bias, spec.transposed)
        stored += [(module, scaled(range(at, at + 1), spec.head_dim)) for at in range(count)]
    if spec.qkv_interleaved:
        queries = [head + 2 * (head // group) for head in share.query]
        keys = [head * (group + 2) + group for head in share.kv]
        values = [key + 1 for key in keys]
    else:
        queries, keys = list(share.query), [heads + head for head in share.kv]
        values = [key + kv_heads for key in keys]
    return [stored[head] for head in queries + keys + values]
