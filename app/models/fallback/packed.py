"""Batches a transformers model by plugging Tailrace's paged attention into it."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...kv_cache.storage import CacheLayout
from ...ops.base import Heads, Limits, Ops, Scoring
from ...ops.tiles import unroll
from ...protocol import StepPlan
from ...worker.runner import Forward
from ..batch import Batch
from .common import FallbackRunner, wanted_counts

_NAME = "tailrace"
_UNSUPPORTED_ARGUMENTS = "softcap", "s_aux", "position_bias", "alibi"


class _UnsuitableError(Exception):
    """The model does something that the paged attention does not."""


def try_packed(model: Any, ops: Ops, limits: Limits, tokenizer_size: int) -> "PackedRunner | None":
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # the paged cache has one shape for all layers
        return None
    layer_types = set(getattr(config, "layer_types", None) or ())
    ropes = str(getattr(config, "rope_parameters", None))
    # These show only in long texts, so the trial run would miss them.
    if (
        not getattr(model, "_supports_attention_backend", False)
        or layer_types - {"full_attention", "sliding_attention"}
        or "dynamic" in ropes
        or "longrope" in ropes
    ):
        return None
    runner = PackedRunner(model, ops, limits, tokenizer_size)
    if runner.agrees_with_transformers():
        return runner
    model.set_attn_implementation(runner.own_attention)
    return None


class PackedRunner(FallbackRunner):
    def __init__(self, model: Any, ops: Ops, limits: Limits, tokenizer_size: int) -> None:
        super().__init__(model, ops, limits, tokenizer_size)
        config = self._config = model.config.get_text_config()
        query = config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // query
        self._heads = Heads(query, getattr(config, "num_key_value_heads", None) or query, dim)
        self._layout = CacheLayout(
            config.num_hidden_layers, self._heads.kv, ops.block_size, dim, ops.dtype
        )
        self.block_bytes = self._layout.block_bytes
        self._attention = ops.attention(self._heads, self.limits)
        self.own_attention = model.config._attn_implementation
        transformers.AttentionInterface.register(_NAME, self._attend)

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = self._layout.allocate(num_blocks, self.ops.device)

    def forward(self, plan: StepPlan) -> Forward:
        if self.model.config._attn_implementation != _NAME:
            self.model.set_attn_implementation(_NAME)
        self.table.update(plan)
        packing = self.table.pack(plan.rows, plan.starts, plan.counts)
        self._attention.plan(packing.spans)
        rows, positions, slots = map(
            self.ops.upload, (packing.rows, packing.spans.positions, packing.slots)
        )
        batch = Batch(
            self.table.tokens[rows, positions], positions, slots, self._cache, self._attention
        )
        counts = wanted_counts(plan)
        chunks, places = unroll(counts)
        wanted = (packing.spans.cu_seqlens[1:] - counts)[chunks] + places
        logits, _ = self.run_model(
            batch.token_ids,
            wanted,
            position_ids=positions.long()[None],
            use_cache=False,
            tailrace_step=(batch, iter(range(len(self._cache)))),
        )
        return Forward(plan, logits, np.cumsum([0, *counts], dtype=np.int32))

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **arguments: Any
    ) -> tuple[Tensor, None]:
        """Called by transformers: [1, head, token, dim] in, [1, token, head, dim] out."""
        batch, layers = arguments["tailrace_step"]
        index, heads, count = next(layers), self._heads, query.shape[2]
        window = arguments.get("sliding_window") or 0
        shapes = [(1, size, count, heads.dim) for size in (heads.query, heads.kv, heads.kv)]
        if (
            mask is not None
            or [query.shape, key.shape, value.shape] != shapes
            or window != self._configured_window(index)
            or any(arguments.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS)
        ):
            raise _UnsuitableError
        qkv = torch.cat([query, key, value], 1)[0].transpose(0, 1).flatten(1).contiguous()
        cache, positions = batch.cache[index], batch.positions
        queries = self.ops.rotate_and_cache(qkv.to(cache.dtype), cache, positions, batch.slots)
        scoring = Scoring(float(arguments.get("scaling") or heads.dim**-0.5), window)
        return batch.attention(queries, cache, positions, scoring).view(
            1, count, -1, heads.dim
        ), None

    def _configured_window(self, layer: int) -> int:
        """Some models apply their window through the mask alone."""
        types = getattr(self._config, "layer_types", None)
        slides = not types or types[layer] == "sliding_attention"
        return int((slides and getattr(self._config, "sliding_window", None)) or 0)
