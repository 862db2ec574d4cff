"""Attention through the flash-attn package, with the tuned kernels for everything else.

A CUDA graph fixes every shape but the cache's lengths. So a step makes two calls whose shapes
follow from its token count: one for decoding tokens, and one for tiles of the other chunks. The
sequences that a call has no use for are empty.
"""

import numpy as np
import torch
from torch import Tensor

from ...errors import StartupError
from ..base import Attention, Heads, Ints, Limits, Ops, Scoring, Spans
from ..tiles import cut_into_tiles, unroll
from . import CudaOps

try:
    import flash_attn  # type: ignore[import-not-found]
except ImportError as error:
    raise StartupError(
        f"--attention flash-attn cannot import its package ({error}); install tailrace[flash]."
    ) from None

_TILE = 64  # the tokens that one block of flash-attn's threads takes
_FEW = 8  # tokens of a chunk or a step that go one by one, as if each were decoding


class FlashAttention(Attention):
    def __init__(self, ops: Ops, heads: Heads, limits: Limits, causal: bool) -> None:
        super().__init__(ops, heads, limits, causal)
        self._max_decoding = max(limits.sequences, _FEW)
        tiles, blocks = self._max_tiles(limits.tokens), -(-limits.context // ops.block_size)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=ops.device)

        self._key_counts, self._bounds = zeros(self._max_decoding), zeros(2, tiles + 1)
        self._token_tables = zeros(self._max_decoding, blocks)
        self._tile_tables = zeros(tiles, blocks)
        self._is_decoding = zeros(self._max_decoding, 1, 1).bool()

    def plan(self, spans: Spans) -> None:
        starts, ends, upload = spans.cu_seqlens[:-1], spans.cu_seqlens[1:], self.ops.upload
        counts = ends - starts
        seen = spans.positions + 1 if self.causal else spans.key_counts.repeat(counts)
        # Decoding sequences come first. One that does not makes a tile.
        split = int(((counts <= _FEW) & (ends <= self._max_decoding)).cumprod().sum())
        decoding = spans.cu_seqlens[split]

        key_counts = np.zeros(self._max_decoding, np.int32)
        key_counts[:decoding] = seen[:decoding]
        upload(key_counts, self._key_counts)
        self._upload_tables(spans.block_tables[unroll(counts[:split])[0]], self._token_tables)

        # The causal mask ends at a sequence's last key, so a tile can pass for a sequence. The
        # first starts after the decoding tokens: queries without keys would write out of bounds.
        seqs, first, tokens = cut_into_tiles(starts[split:], counts[split:], _TILE)
        sizes = np.zeros(self._bounds.shape, np.int32)
        sizes[0, 0] = decoding
        sizes[:, 1 : len(seqs) + 1] = tokens, seen[first + tokens - 1]
        upload(sizes.cumsum(1, np.int32), self._bounds)
        upload((key_counts > 0)[:, None, None], self._is_decoding)
        self._upload_tables(spans.block_tables[split + seqs], self._tile_tables)

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        self._check(scoring)
        tokens, (keys, values) = len(queries), cache.transpose(2, 3).unbind(1)
        queries = queries.view(tokens, -1, self.heads.dim)
        decoding = min(tokens, self._max_decoding)
        options = {
            "softmax_scale": scoring.scale,
            "causal": self.causal,
            "window_size": (scoring.window - 1, 0) if scoring.window else (-1, -1),
            "softcap": scoring.soft_cap,
            "alibi_slopes": scoring.bias and scoring.bias.values,
        }
        decoded: Tensor = flash_attn.flash_attn_with_kvcache(
            queries[:decoding, None],
            keys,
            values,
            cache_seqlens=self._key_counts[:decoding],
            block_table=self._token_tables[:decoding],
            **options,
        )[:, 0]
        if tokens <= _FEW:
            return decoded.flatten(1)
        tiles = self._max_tiles(tokens)
        result: Tensor = flash_attn.flash_attn_varlen_func(
            queries,
            keys,
            values,
            *self._bounds[:, : tiles + 1],
            _TILE,
            self.limits.context,
            block_table=self._tile_tables[:tiles],
            **options,
        )
        first = result[:decoding]
        torch.where(self._is_decoding[:decoding], decoded, first, out=first)
        return result.flatten(1)

    def _max_tiles(self, tokens: int) -> int:
        return min(tokens, self.limits.sequences) + tokens // _TILE

    def _upload_tables(self, tables: Ints, out: Tensor) -> None:
        if len(tables):
            out[: len(tables), : tables.shape[1]] = self.ops.upload(tables)

    def _check(self, scoring: Scoring) -> None:
        if scoring.sinks is not None or self.heads.latent:
            raise StartupError(
                "flash-attn has no attention sinks or latent attention; use --attention auto."
            )
        has_size = self.heads.dim in range(8, 257, 8)
        if not has_size or (scoring.bias and scoring.bias.kind != "alibi"):
            raise StartupError(
                "flash-attn lacks this model's position bias or head size; use --attention auto."
            )


class FlashOps(CudaOps):
    block_size = 256  # the smallest page that flash-attn takes

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        return FlashAttention(self, heads, limits, causal)
