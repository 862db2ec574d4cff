"""The sparse feed-forward: a mixture of experts, each split across ranks like a dense one."""

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...ops.experts import Router
from ...sharding.layers import Projection
from ...sharding.partition import feature_share
from ..spec import MoeSpec
from .mlp import Mlp


class Moe:
    def __init__(self, spec: MoeSpec, weights: Weights, path: str, hidden_size: int) -> None:
        group, count = weights.group, spec.experts.count
        bias, choice_bias = (
            weights.whole(path + name, count, dtype=torch.float32) if name else None
            for name in (spec.router_bias, spec.choice_bias)
        )
        matrix = weights.unquantized(Projection(path + spec.router, count, hidden_size))
        router = Router(spec.routing, weights.load_matrix(matrix), bias, choice_bias)
        features = feature_share(spec.experts.size, group.size, group.rank)
        self._experts = weights.experts(router, spec.experts, path, features, spec.activation)
        self._shared = Mlp(spec.shared, weights, path, hidden_size) if spec.shared else None
        self._gated_sum = None
        if spec.shared_gate:
            gate = weights.unquantized(Projection(path + spec.shared_gate, 1, hidden_size))
            self._gated_sum = weights.ops.gated_sum(weights.load_matrix(gate))

    def __call__(self, x: Tensor, slots: Tensor | None) -> Tensor:
        routed = self._experts(x, slots)
        if not self._shared:
            return routed
        shared = self._shared(x, slots)
        return self._gated_sum(routed, shared, x) if self._gated_sum else routed.add_(shared)
