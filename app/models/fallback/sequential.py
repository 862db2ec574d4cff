"""Runs a transformers model one sequence at a time, each on the model's own kind of cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.base import Ops
from ..batch import Batch
from .common import TransformersModel, logit_counts

_STATE_NAMES = "past_key_values", "cache_params", "state"


class SequentialModel(TransformersModel):
    def __init__(self, module: Any, ops: Ops) -> None:
        super().__init__(module, ops)
        config = module.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            layers = list(config.per_layer_config)
        else:
            layers = [config] * getattr(config, "num_hidden_layers", 1)
        # An estimate, as if it had an ordinary cache.
        self.own_cache_bytes = sum(map(_cached_values, layers)) * ops.dtype.itemsize
        self.keeps_state = True  # otherwise every step computes the whole text
        self._rope_switches = set(map(_rope_switch, layers))
        self._states: dict[int, dict[str, Any]] = {}

    def __call__(self, batch: Batch) -> Tensor:
        seq_indices, starts, counts, _ = batch.chunks
        assert batch.history is not None
        self._states = {at: self._states[at] for at in seq_indices if at in self._states}
        chunks = zip(seq_indices, starts, counts, logit_counts(batch.chunks).tolist(), strict=True)
        return torch.cat([self._run_chunk(batch.history, *chunk) for chunk in chunks])

    def _run_chunk(
        self, history: Tensor, seq_index: int, start: int, count: int, wanted: int
    ) -> Tensor:
        # Not every kind of cache can be continued by several tokens, so a chunk starts over.
        state = self._states.pop(seq_index, {})
        continues = self.keeps_state and start and count == 1 and start not in self._rope_switches
        state = state if continues else {}
        tokens = history[seq_index, start if state else 0 : start + count]
        indices = np.arange(len(tokens) - wanted, len(tokens), dtype=np.int32)
        logits, output = self._run(tokens, indices, use_cache=self.keeps_state, **state)
        if self.keeps_state:
            names = [name for name in _STATE_NAMES if output.get(name) is not None]
            self._states[seq_index] = {name: output[name] for name in names}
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
