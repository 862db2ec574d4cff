"""Attention through the flash-attn package, with the tuned kernels for everything else."""

import numpy as np
import torch
from torch import Tensor

from ...errors import StartupError
from ..base import Attention, Heads, Limits, Scoring, Spans
from . import CudaOps

try:
    from flash_attn import flash_attn_varlen_func  # type: ignore[import-not-found]
except ImportError as error:
    raise StartupError(
        f"--attention flash-attn cannot import its package ({error}); install tailrace[flash]."
    ) from None


class FlashAttention(Attention):
    def plan(self, spans: Spans) -> None:
        key_bounds = np.cumsum([0, *spans.key_counts], dtype=np.int32)
        self._bounds = self.ops.upload(np.stack([spans.cu_seqlens, key_bounds]))
        self._longest = int(np.diff(spans.cu_seqlens).max()), int(spans.key_counts.max())
        self._tables = self.ops.upload(np.ascontiguousarray(spans.block_tables))
        self._tokens = len(spans.positions)

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        if scoring.sinks is not None or self.heads.latent:
            raise StartupError(
                "flash-attn has no attention sinks or latent attention; use --attention auto."
            )
        if (scoring.bias and scoring.bias.kind != "alibi") or self.heads.dim not in range(
            8, 257, 8
        ):
            raise StartupError(
                "flash-attn lacks this model's position bias or head size; use --attention auto."
            )
        keys, values = cache.transpose(2, 3).unbind(1)
        attended = flash_attn_varlen_func(
            queries[: self._tokens].view(self._tokens, -1, self.heads.dim),
            keys,
            values,
            *self._bounds,
            *self._longest,
            softmax_scale=scoring.scale,
            causal=self.causal,
            window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
            softcap=scoring.soft_cap,
            alibi_slopes=scoring.bias and scoring.bias.values,
            block_table=self._tables,
        )
        result = torch.empty_like(queries)
        result[: self._tokens] = attended.flatten(1)
        return result


class FlashOps(CudaOps):
    block_size = 256  # the smallest page that flash-attn takes
    uses_graphs = False  # its launches depend on the longest sequence of each step

    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention:
        return FlashAttention(self, heads, limits, causal)
