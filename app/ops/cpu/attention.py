"""Cuts a step into the tiles that attention.c works through."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from ..base import FP8, Attention, Heads, Limits, Ops, Scoring, Spans
from ..tiles import cut_into_tiles
from .formats import BIASES, FORMATS, address, dense
from .memory import empty

_TILE = 48  # rows that take turns at a segment of keys while it is in the CPU's cache


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("tiles", "positions", "last_keys")),
        *((name, ctypes.c_void_p) for name in ("key_counts", "block_tables")),
        *((name, ctypes.c_int32) for name in ("tile_count", "max_rows", "table_width", "max_keys")),
        *((name, ctypes.c_int32) for name in ("query_heads", "kv_heads", "dim", "causal")),
        *((name, ctypes.c_int32) for name in ("value_dim", "latent")),
    )


class PagedAttention(Attention):
    def __init__(
        self, ops: Ops, heads: Heads, limits: Limits, causal: bool, kernels: ctypes.CDLL
    ) -> None:
        super().__init__(ops, heads, limits, causal)
        self._kernels, self._out_width = kernels, heads.query * heads.value_dim

    def plan(self, spans: Spans) -> None:
        heads, bounds = self.heads, spans.cu_seqlens * self.heads.group
        tiles = np.stack(cut_into_tiles(bounds[:-1], bounds[1:] - bounds[:-1], _TILE), 1)
        arrays = tiles, spans.positions, spans.causal_limits, spans.key_counts, spans.block_tables
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self._plan = _Plan(
            *(array.ctypes.data for array in self._arrays),
            *(len(tiles), tiles[:, 2].max(), spans.block_tables.shape[1], spans.key_counts.max()),
            *(heads.query, heads.kv, heads.dim, self.causal, heads.value_dim, heads.latent),
        )
        self._address = ctypes.addressof(self._plan)

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        dtype = queries.dtype if cache.dtype == FP8 else cache.dtype
        queries, biases, kind, reach = dense(queries, dtype), None, 0, 0
        if bias := scoring.bias:
            biases, kind = dense(bias.values, torch.float32), BIASES[bias.kind]
            reach = biases.shape[-1] // 2
        sinks = None if scoring.sinks is None else dense(scoring.sinks, torch.float32)
        out = empty(queries.shape[0], self._out_width, dtype)
        self._kernels.attend(
            self._address,
            queries.data_ptr(),
            cache.data_ptr(),
            out.data_ptr(),
            address(biases),
            address(sinks),
            address(scoring.cache_scales),
            scoring.scale,
            scoring.soft_cap,
            kind,
            reach,
            scoring.window,
            FORMATS[dtype],
        )
        return out
