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

    def __call__(self, x: Tensor, slots: Tensor | None) -> Tensor:
        routed = self._experts(x, slots)
        return routed.add_(self._shared(x, slots)) if self._shared else routed
