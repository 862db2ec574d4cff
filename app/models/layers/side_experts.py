"""Gemma 4's experts, which run beside the dense feed-forward with norms of their own."""

from dataclasses import replace

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...ops.experts import Router
from ...sharding.layers import Projection
from ...sharding.partition import feature_share
from ..spec import ModelSpec, MoeSpec
from .norms import load_norm, unit_norm


class SideExperts:
    def __init__(self, spec: MoeSpec, model: ModelSpec, weights: Weights, path: str) -> None:
        self._ops, self._group = ops, group = weights.ops, weights.group
        width, count = model.hidden_size, spec.experts.count
        self._dense_norm = load_norm(model, weights, f"{path}post_feedforward_layernorm_1")
        inner = load_norm(model, weights, f"{path}post_feedforward_layernorm_2").weight
        self._sum = replace(unit_norm(model, weights), inner=inner)

        # The router has a norm of its own, but reads the experts' input here. So its matrix undoes
        # their norm's weights, and none of those may be zero.
        norm = load_norm(model, weights, f"{path}pre_feedforward_layernorm_2")
        least = max(torch.finfo(ops.dtype).tiny, 1e-12)
        self._norm = replace(norm, weight=norm.weight.masked_fill(norm.weight.abs() < least, least))
        scales = weights.whole(f"{path}router.scale", width, dtype=torch.float32) * width**-0.5
        stored = weights.unquantized(Projection(path + spec.router, count, width))
        matrix = weights.load_matrix(stored.float() * (scales / self._norm.weight).cpu())
        gains = weights.whole(f"{path}router.per_expert_scale", count, dtype=torch.float32)
        features = feature_share(spec.experts.size, group.size, group.rank)
        router = Router(spec.routing, matrix, gains=gains)
        self._experts = weights.experts(router, spec.experts, path, features, spec.activation)

    def __call__(self, dense: Tensor, residual: Tensor, slots: Tensor | None) -> Tensor:
        """The sum of both outputs. `dense` is the feed-forward's, of all ranks."""
        norm = self._ops.norm
        sparse = self._group.sum(self._experts(norm(residual, None, self._norm)[0], slots))
        return norm(sparse, norm(dense, None, self._dense_norm)[0], self._sum)[1]
