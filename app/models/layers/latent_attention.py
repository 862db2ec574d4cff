"""DeepSeek's latent attention, in the absorbed form.

The cache holds one latent and one rotary key for each token. The matrices that would expand the
latent into each head's key and value are applied to the head's query and output instead.
"""

from torch import Tensor

from ...errors import StartupError
from ...loading.weights import Weights
from ...ops.base import FP8, Heads, Scoring
from ...sharding.layers import Projection, column_parallel, row_parallel
from ...sharding.partition import head_share, scaled
from ..base import CachedLayer
from ..batch import LayerCache
from ..spec import LatentAttentionSpec, ModelSpec

_NORM_EPS = 1e-6  # whatever the model's other norms have


class LatentAttention:
    def __init__(
        self,
        spec: LatentAttentionSpec,
        model: ModelSpec,
        weights: Weights,
        path: str,
        rope: Tensor,
    ) -> None:
        if weights.ops.cache_dtype == FP8:
            raise StartupError("Latent attention has no FP8 cache; drop --kv-cache-dtype.")
        self._ops, self._spec, self._rope, group = weights.ops, spec, rope, weights.group
        path, width, rank = path + spec.module, model.hidden_size, spec.query_rank
        heads = head_share(spec.heads, 1, group.size, group.rank).query
        self._key_dim, head_dim = spec.latent + spec.rotary_dim, spec.plain_dim + spec.rotary_dim
        self.cached = CachedLayer(Heads(len(heads), 1, self._key_dim, spec.latent))
        self._scoring = Scoring(spec.scale)

        # Every rank computes the whole latent, and the whole low-rank query if there is one.
        kv = Projection(f"{path}.kv_a_proj_with_mqa", self._key_dim, width, spec.bias)
        name = f"{path}.q_b_proj" if rank else f"{path}.q_proj"
        queries = Projection(name, spec.heads * head_dim, rank or width), scaled(heads, head_dim)
        low_rank = Projection(f"{path}.q_a_proj", rank, width, spec.bias), range(rank)
        self._qkv = column_parallel(
            weights, [low_rank if rank else queries, (kv, range(kv.outputs))]
        )
        self._kv_norm = weights.norm(f"{path}.kv_a_layernorm", spec.latent, _NORM_EPS)
        if rank:
            self._query_norm = weights.norm(f"{path}.q_a_layernorm", rank, _NORM_EPS)
            self._expand_queries = column_parallel(weights, [queries])

        size = spec.plain_dim + spec.value_dim
        expansion = Projection(f"{path}.kv_b_proj", spec.heads * size, spec.latent)
        matrix, starts = weights.unquantized(expansion), [head * size for head in heads]
        keys = [range(start, start + spec.plain_dim) for start in starts]
        values = [range(start + spec.plain_dim, start + size) for start in starts]
        self._absorb = weights.per_head_linear(expansion, matrix, keys, transposed=True)
        self._expand_values = weights.per_head_linear(expansion, matrix, values)
        out = Projection(f"{path}.o_proj", width, spec.heads * spec.value_dim, spec.bias)
        self.out = row_parallel(weights, group, out, scaled(heads, spec.value_dim))

    def __call__(self, x: Tensor, positions: Tensor, cache: LayerCache) -> Tensor:
        """The heads' outputs, for `out`."""
        ops, spec, by_head = self._ops, self._spec, (self.cached.heads.query, -1)
        queries, kv = self._qkv(x).tensor_split([-self._key_dim], 1)
        if spec.query_rank:
            queries = self._expand_queries(
                ops.norm(queries.contiguous(), None, self._query_norm)[0]
            )
        plain, rotary = queries.unflatten(1, by_head).tensor_split([spec.plain_dim], 2)
        queries = ops.rotate_and_cache_latent(
            self._absorb(plain),
            rotary,
            kv,
            cache.blocks,
            positions,
            cache.slots,
            self._rope,
            self._kv_norm,
            spec.interleaved,
        )
        latents = cache.attention(queries, cache.blocks, positions, self._scoring)
        return self._expand_values(latents.unflatten(1, by_head))
