"""The small Gemma 4 models embed a token again for each layer, which gates it into its output."""

from dataclasses import replace

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...sharding.layers import Linear, Projection, column_parallel
from ..spec import LayerEmbeddingSpec, ModelSpec
from .norms import load_norm


class LayerEmbeddings:
    def __init__(self, spec: LayerEmbeddingSpec, model: ModelSpec, weights: Weights) -> None:
        self._ops, self._width, size = weights.ops, spec.width, len(model.layers) * spec.width
        self._table = weights.embedding("embed_tokens_per_layer", spec.vocab_size, size)
        self._project = _whole(weights, "per_layer_model_projection", size, model.hidden_size)
        norm = load_norm(model, weights, "per_layer_projection_norm", spec.width)
        # The norm's input is meant to be divided by sqrt(hidden size), and the sum by sqrt(2).
        weight, eps = norm.weight.float() * 0.5**0.5, norm.eps * model.hidden_size
        self._norm, self._scale = replace(norm, weight=weight, eps=eps), (spec.width / 2) ** 0.5

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """[token, width] for each layer."""
        projected, _ = self._ops.norm(
            self._project(embedded).view(-1, self._width), None, self._norm
        )
        looked_up = self._table.embed(token_ids) * self._scale
        return torch.split(looked_up.add_(projected.view_as(looked_up)), self._width, 1)


class EmbeddingGate:
    """Too small to be worth a collective, so every rank computes all of it."""

    def __init__(
        self, spec: LayerEmbeddingSpec, model: ModelSpec, weights: Weights, path: str
    ) -> None:
        gate = _whole(weights, f"{path}per_layer_input_gate", spec.width, model.hidden_size)
        self._gate = weights.ops.activated(gate, spec.activation, gated=False)
        self._out = _whole(weights, f"{path}per_layer_projection", model.hidden_size, spec.width)
        self.output_norm = load_norm(model, weights, f"{path}post_per_layer_input_norm")

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self._out(self._gate(x).mul_(embedding))


def _whole(weights: Weights, name: str, outputs: int, inputs: int) -> Linear:
    return column_parallel(weights, [(Projection(name, outputs, inputs), range(outputs))])
