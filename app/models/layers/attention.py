"""Self-attention over the paged cache."""

from dataclasses import replace

import torch
from torch import Tensor

from ...loading.cache_scales import load_cache_scales
from ...loading.weights import Weights
from ...ops.base import FP8, Heads, Norm, ScoreBias, Scoring
from ...sharding.layers import Outputs, Projection, column_parallel, row_parallel
from ...sharding.partition import HeadShare, head_share, scaled, shifted
from ..base import CachedLayer
from ..batch import LayerCache
from ..positions import alibi_slopes
from ..spec import AttentionSpec, ModelSpec
from .norms import load_norm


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
        self._spec, self._share = spec, share
        heads = Heads(len(share.query), len(share.kv), dim)
        self.cached = CachedLayer(heads, spec.window, spec.shares)
        outputs = _qkv_outputs(spec, spec.inputs or model.hidden_size, path, share)
        self._qkv = column_parallel(weights, outputs)
        self._qk_norms = _qk_norms(spec, model, weights, path)
        self._query_gains = bias = sinks = cache_scales = None
        if spec.rope and rope is not None:
            self._query_gains = spec.rope.query_gains(len(rope), rope.device)
        if spec.shares is not None:
            for name in (*spec.qkv[1:], *(spec.qk_norms or ())[1:]):
                weights.skip(path + name)
        if spec.alibi:
            slopes = alibi_slopes(spec.heads)[share.query.start : share.query.stop]
            bias = ScoreBias(spec.alibi, slopes.to(self._ops.device))
        if spec.sinks:
            sinks = weights.whole(path + spec.sinks, spec.heads, dtype=torch.float32)
            sinks = sinks[share.query.start : share.query.stop].clone()
        if self._ops.cache_dtype == FP8:
            keeper = path if spec.shares is None else model.names.layer.format(spec.shares)
            module = keeper + spec.out.rpartition(".")[0]
            cache_scales = load_cache_scales(weights, module, spec.kv_heads, share.kv)
        scale = spec.scale or dim**-0.5
        self._scoring = Scoring(scale, spec.window, bias, sinks, spec.soft_cap, cache_scales)
        out = Projection(
            path + spec.out, model.hidden_size, spec.heads * dim, spec.out_bias, spec.transposed
        )
        self.out = row_parallel(weights, group, out, scaled(share.query, dim))

    def __call__(self, x: Tensor, positions: Tensor, cache: LayerCache) -> Tensor:
        """The heads' outputs, for `out`."""
        ops, spec, qkv, norms = self._ops, self._spec, self._qkv(x), self._qk_norms
        if spec.gated:
            qkv, gates = qkv.tensor_split([-self.cached.heads.query * spec.head_dim], 1)
        if norms and spec.norms_span_heads:
            qkv, norms = self._normalize_all_heads(qkv, norms), None
        written = cache.blocks if spec.shares is None else cache.blocks[:, :, :0]
        rope, rows = cache.rotary or (self._rope, positions)
        queries = ops.rotate_and_cache(
            qkv,
            written,
            rows,
            cache.slots,
            rope,
            norms,
            spec.value_norm,
            self._query_gains,
            self._scoring.cache_scales,
        )
        attended = cache.attention(queries, cache.blocks, positions, self._scoring)
        return ops.gate(attended, gates) if spec.gated else attended

    def _normalize_all_heads(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        """Every rank has computed all queries and keys, and now keeps its own."""
        spec, share, dim = self._spec, self._share, self._spec.head_dim
        *parts, values = qkv.tensor_split([spec.heads * dim, (spec.heads + spec.kv_heads) * dim], 1)
        for part, norm in zip(parts, norms, strict=True):
            self._ops.norm_in_place(part, norm)
        if len(share.query) == spec.heads:
            return qkv
        pairs = zip(parts, (share.query, share.kv), strict=True)
        own = [part[:, heads.start * dim : heads.stop * dim] for part, heads in pairs]
        return torch.cat([*own, values], 1)


def _qk_norms(
    spec: AttentionSpec, model: ModelSpec, weights: Weights, path: str
) -> tuple[Norm, Norm] | None:
    def load(name: str, heads: int) -> Norm:
        width = spec.head_dim * (heads if spec.norms_span_heads else 1)
        norm = load_norm(model, weights, path + name, width)
        order = [dim for dims in spec.dim_order for dim in dims]
        return replace(norm, weight=norm.weight[order]) if order else norm

    if not spec.qk_norms:
        return None
    query = load(spec.qk_norms[0], spec.heads)
    return query, load(spec.qk_norms[1], spec.kv_heads) if spec.shares is None else query


def _qkv_outputs(spec: AttentionSpec, inputs: int, path: str, share: HeadShare) -> list[Outputs]:
    """Where this rank's query, key, value and gate heads lie in the checkpoint, in that order."""
    kv_heads, group, step = spec.kv_heads, spec.heads // spec.kv_heads, 1 + spec.gated
    heads = spec.heads * step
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
        queries, keys = [head * step for head in share.query], [heads + head for head in share.kv]
        values = [key + kv_heads for key in keys]
    if spec.norms_span_heads:
        queries, keys = list(range(heads)), list(range(heads, heads + kv_heads))
    if spec.shares is not None:
        keys = values = []
    gates = [query + 1 for query in queries] if spec.gated else []
    rotated = [
        (module, shifted(dims, features.start))
        for module, features in (stored[head] for head in queries + keys)
        for dims in spec.dim_order or [range(spec.head_dim)]
    ]
    return rotated + [stored[head] for head in values + gates]
