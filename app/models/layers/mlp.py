"""The dense feed-forward."""

from torch import Tensor

from ...loading.weights import Weights
from ...sharding.layers import Projection, column_parallel, row_parallel
from ...sharding.partition import feature_share, shifted
from ..spec import MlpSpec


class Mlp:
    def __init__(self, spec: MlpSpec, weights: Weights, path: str, hidden_size: int) -> None:
        group, stored = weights.group, (spec.bias, spec.transposed)
        features = feature_share(spec.size, group.size, group.rank)
        if spec.fused:
            both = Projection(path + spec.up[0], 2 * spec.size, hidden_size, *stored)
            ups = [(both, features), (both, shifted(features, spec.size))]
        else:
            ups = [
                (Projection(path + n, spec.size, hidden_size, *stored), features) for n in spec.up
            ]
        up = column_parallel(weights, ups)
        self._up = weights.ops.activated(up, spec.activation, gated=len(ups) == 2)
        down = Projection(path + spec.down, hidden_size, spec.size, *stored)
        self._down = row_parallel(weights, group, down, features)

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        return self._down(self._up(x))
