"""Paged attention as fixed-size tiles of queries against fixed segments of keys.

Segments start at fixed key positions and merge in order, so a token's sums are the same in a
prefill, a decode or any chunk between them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..base import Attention, Scoring, Spans
from ..tiles import cut_into_tiles

TILE = 8  # query rows; a row is one head of one token, and a tile's rows share a KV head
SEGMENT = 128
LOWEST = -1e30


@dataclass(frozen=True)
class _Segment:
    """The first `len(pages)` tiles reach this segment."""

    key_positions: Tensor
    pages: Tensor  # [tile, key or value, KV head, page], as rows of the flattened cache


class ReferenceAttention(Attention):
    def plan(self, spans: Spans) -> None:
        group, kv_heads, upload = self.heads.group, self.heads.kv, self.ops.upload
        bounds = spans.cu_seqlens * group
        seqs, first, count = cut_into_tiles(bounds[:-1], np.diff(bounds), TILE)
        rows = first[:, None] + np.minimum(np.arange(TILE), count[:, None] - 1)
        positions = spans.positions[rows // group]
        last_keys = spans.key_counts[seqs, None] - 1
        if self.causal:
            last_keys = spans.causal_limits[rows // group]
        order = np.argsort(-last_keys[:, -1], kind="stable")
        seqs, rows, positions, last_keys = (
            seqs[order],
            rows[order],
            positions[order],
            last_keys[order],
        )

        heads = np.arange(kv_heads)[:, None] * group + rows[:, None] % group  # [tile, KV head, row]
        gather = rows[:, None] // group * self.heads.query + heads
        scatter = np.empty(bounds[-1] * kv_heads, np.int64)
        scatter[gather.ravel()] = np.arange(gather.size)
        self._heads, self._gather, self._scatter = (
            upload(heads),
            upload(gather.ravel()),
            upload(scatter),
        )
        self._positions = upload(positions)[:, None, :, None]
        self._last_keys = upload(last_keys)[:, None, :, None]

        self._segments = []
        size, tables = self.ops.block_size, spans.block_tables
        block_pages = kv_heads if self.heads.latent else 2 * kv_heads
        for low in range(0, last_keys.max() + 1, SEGMENT):
            columns = np.arange(low // size, (low + SEGMENT) // size).clip(max=tables.shape[1] - 1)
            blocks = tables[seqs[last_keys[:, -1] >= low, None], columns].astype(np.int64)
            pages = blocks[:, None] * block_pages + np.arange(block_pages)[:, None]
            keys = torch.arange(low, low + SEGMENT, device=self.ops.device)
            self._segments.append(_Segment(keys, upload(pages).unflatten(1, (-1, kv_heads))))

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        dim = self.heads.dim
        tiles = queries.reshape(-1, dim).index_select(0, self._gather).float() * scoring.scale
        tiles = tiles.view(-1, self.heads.kv, TILE, dim)
        first, *rest = self._segments
        peak, mass, total = self._attend(tiles, cache, first, scoring)
        for segment in rest:
            next_peak, next_mass, next_total = self._attend(tiles, cache, segment, scoring)
            live = slice(len(next_peak))
            top = torch.maximum(peak[live], next_peak)
            old, new = (peak[live] - top).exp_(), (next_peak - top).exp_()
            peak[live] = top
            mass[live].mul_(old).add_(next_mass.mul_(new))
            total[live].mul_(old).add_(next_total.mul_(new))
        if scoring.sinks is not None:
            mass += (scoring.sinks[self._heads, None] - peak).exp_()
        result = total.div_(mass).view(-1, self.heads.value_dim).index_select(0, self._scatter)
        return result.view(-1, self.heads.query * self.heads.value_dim).to(queries.dtype)

    def _attend(
        self, tiles: Tensor, cache: Tensor, segment: _Segment, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's highest score in the segment, its sum of weights, and its weighted values."""
        live, key_positions = slice(len(segment.pages)), segment.key_positions
        pages = cache.view(-1, cache.shape[3] * cache.shape[4])
        shape = -1, self.heads.kv, SEGMENT, self.heads.dim
        keys, *stored_values = (
            pages.index_select(0, rows.flatten()).view(shape).float()
            for rows in segment.pages.unbind(1)
        )
        if scoring.cache_scales is not None:
            for part, scales in zip((keys, *stored_values), scoring.cache_scales, strict=True):
                part.mul_(scales[:, None, None])
        values = stored_values[0] if stored_values else keys[..., : self.heads.latent]
        scores = tiles[live] @ keys.mT
        if cap := scoring.soft_cap:
            scores.div_(cap).tanh_().mul_(cap)
        hidden = key_positions > self._last_keys[live]
        if scoring.window:
            hidden |= key_positions <= self._positions[live] - scoring.window
        if scoring.bias:
            scores += self._bias(live, key_positions, scoring)
        peak = scores.masked_fill_(hidden, LOWEST).amax(3, keepdim=True)
        # exp is many times slower where it underflows.
        weights = scores.sub_(peak).clamp_(min=-80).exp_().mul_(~hidden)
        return peak, weights.sum(3, keepdim=True), weights @ values

    def _bias(self, live: slice, key_positions: Tensor, scoring: Scoring) -> Tensor:
        assert scoring.bias
        values, heads = scoring.bias.values, self._heads[live, :, :, None]
        distance = key_positions - self._positions[live]
        match scoring.bias.kind:
            case "alibi":
                return values[heads] * distance
            case "falcon":
                return (values[heads].bfloat16() * key_positions.bfloat16()).float() * scoring.scale
            case "table":
                reach = values.shape[1] // 2
                return values[heads, distance.clamp(-reach, reach) + reach]
