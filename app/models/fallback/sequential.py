"""Runs a transformers model one sequence at a time, each on the model's own kind of cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.base import Limits, Ops
from ...protocol import StepPlan
from ...worker.runner import Forward
from .common import FallbackRunner, wanted_counts

_STATE_NAMES = "past_key_values", "cache_params", "state"


class SequentialRunner(FallbackRunner):
    """Blocks only account for memory here, as if the model had an ordinary cache."""

    reuses_prefixes = False

    def __init__(self, model: Any, ops: Ops, limits: Limits, tokenizer_size: int) -> None:
        super().__init__(model, ops, limits, tokenizer_size)
        config = model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            layers = list(config.per_layer_config)
        else:
            layers = [config] * getattr(config, "num_hidden_layers", 1)
        self.block_bytes = sum(map(_cached_values, layers)) * ops.block_size * ops.dtype.itemsize
        self._rope_switches = set(map(_rope_switch, layers))
        self._states: dict[int, dict[str, Any]] = {}
        self._keeps_state = True
        self._keeps_state = self.agrees_with_transformers()

    def allocate_cache(self, num_blocks: int) -> None:
        self._states.clear()

    def forward(self, plan: StepPlan) -> Forward:
        self.table.update(plan)
        self._states = {row: self._states[row] for row in plan.rows if row in self._states}
        counts = wanted_counts(plan)
        chunks = zip(plan.rows, plan.starts, plan.counts, counts.tolist(), strict=True)
        logits = torch.cat([self._run_chunk(*chunk) for chunk in chunks])
        return Forward(plan, logits, np.cumsum([0, *counts], dtype=np.int32))

    def _run_chunk(self, row: int, start: int, count: int, wanted: int) -> Tensor:
        # Not every kind of cache can be continued by several tokens, so a chunk starts over.
        state = self._states.pop(row, {})
        state = state if start and count == 1 and start not in self._rope_switches else {}
        tokens = self.table.tokens[row, start if state else 0 : start + count]
        indices = np.arange(len(tokens) - wanted, len(tokens), dtype=np.int32)
        logits, output = self.run_model(tokens, indices, use_cache=self._keeps_state, **state)
        if self._keeps_state:
            self._states[row] = {n: output[n] for n in _STATE_NAMES if output.get(n) is not None}
        return logits


def _cached_values(layer: Any) -> int:
    """For each token, from the layer's config."""
    heads = getattr(layer, "num_attention_heads", 1)
    kv_share = (getattr(layer, "num_key_value_heads", None) or heads) / heads
    return int(2 * layer.hidden_size * kv_share)


def _rope_switch(layer: Any) -> int | None:
    """From this position on, LongRoPE turns every token differently, so cached keys are void."""
    key, rope = "original_max_position_embeddings", getattr(layer, "rope_parameters", None) or {}
    return getattr(layer, key, None) or rope.get(key)
