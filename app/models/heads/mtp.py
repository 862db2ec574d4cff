"""The multi-token prediction layer that a checkpoint carries beside its model."""

from dataclasses import replace

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...sharding.layers import Projection, column_parallel
from ..decoder import Layer
from ..layers.norms import load_norm
from ..spec import ModelSpec
from .base import DraftHead


def has_prediction_layer(spec: ModelSpec, weights: Weights) -> bool:
    """Fine-tunes and quantizers often drop it, and leave config.json as it was."""
    return spec.prediction is not None and weights.has(f"{spec.prediction.state_norm}.weight")


class PredictionLayer(DraftHead):
    """It shares the model's embedding and head. Of several layers, the first makes every draft."""

    def __init__(self, spec: ModelSpec, weights: Weights, max_len: int) -> None:
        own, ops, width = spec.prediction, weights.ops, spec.hidden_size
        assert own
        assert own.layer.mixer.rope
        rope = own.layer.mixer.rope.table(max_len, ops.device)
        layer = Layer(own.layer, spec, weights, own.path, rope, None)
        super().__init__(replace(spec, layers=[own.layer]), ops, layer, spec.vocab_size)
        self._embedding_norm = load_norm(spec, weights, own.embedding_norm)
        self._state_norm = load_norm(spec, weights, own.state_norm)
        self._final_norm = load_norm(spec, weights, own.final_norm)
        merge = Projection(own.merge, width, 2 * width)
        self._merge = column_parallel(weights, [(merge, range(width))])

    def first_states(self, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)

    def _read(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embedded, _ = self._ops.norm(self.vocabulary.embed(token_ids), None, self._embedding_norm)
        states, _ = self._ops.norm(states, None, self._state_norm)
        merged = self._merge(torch.cat([embedded, states], 1))
        return self._layer.read(merged, None, self._layer.mixer_norm)

    def _next_states(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._ops.norm(x, residual, self._final_norm)[0]
