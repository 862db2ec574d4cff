"""Gated DeltaNet: linear attention, whose memory of a sequence is a state of fixed size."""

import torch
from torch import Tensor

from ...loading.weights import Weights
from ...ops.recurrent import DeltaHeads, DeltaWeights
from ...sharding.layers import Outputs, Projection, column_parallel, row_parallel
from ...sharding.partition import head_share, scaled, shifted
from ..batch import LayerState
from ..spec import DeltaSpec, ModelSpec


class GatedDeltaNet:
    def __init__(self, spec: DeltaSpec, model: ModelSpec, weights: Weights, path: str) -> None:
        whole, group, path = spec.heads, weights.group, f"{path}{spec.module}."
        share = head_share(whole.value, whole.key, group.size, group.rank)
        keys, values = share.kv, share.query
        self.heads = DeltaHeads(len(keys), len(values), whole.key_dim, whole.value_dim, whole.taps)
        layout = _by_key_head if spec.interleaved else _separate
        self._project = column_parallel(
            weights, layout(whole, model.hidden_size, path, keys, values)
        )

        def load(name: str, *shape: int) -> Tensor:
            return weights.whole(path + name, *shape, dtype=torch.float32)

        filters = load("conv1d.weight", whole.convolved, 1, whole.taps)[:, 0]
        own = torch.cat([filters[cut.start : cut.stop] for cut in _channels(whole, keys, values)])
        self._weights = DeltaWeights(
            convolution=own.T.contiguous(),
            decay_rates=load("A_log", whole.value).exp()[values.start : values.stop].clone(),
            decay_biases=load("dt_bias", whole.value)[values.start : values.stop].clone(),
            norm=load("norm.weight", whole.value_dim),
            eps=model.norm_eps,
        )
        out = Projection(f"{path}out_proj", model.hidden_size, whole.value * whole.value_dim)
        self.out = row_parallel(weights, group, out, scaled(values, whole.value_dim))

    def __call__(self, x: Tensor, positions: Tensor, state: LayerState) -> Tensor:
        """The heads' outputs, for `out`."""
        return state.recurrence(self._project(x), state.memory, state.layer, self._weights)


def _channels(whole: DeltaHeads, keys: range, values: range) -> list[range]:
    """This rank's part of [all queries | all keys | all values]."""
    own, width = scaled(keys, whole.key_dim), whole.key * whole.key_dim
    return [own, shifted(own, width), shifted(scaled(values, whole.value_dim), 2 * width)]


def _separate(
    whole: DeltaHeads, inputs: int, path: str, keys: range, values: range
) -> list[Outputs]:
    qkv = Projection(f"{path}in_proj_qkv", whole.convolved, inputs)
    gates = Projection(f"{path}in_proj_z", whole.value * whole.value_dim, inputs)
    return [
        *((qkv, features) for features in _channels(whole, keys, values)),
        (gates, scaled(values, whole.value_dim)),
        *((Projection(f"{path}in_proj_{name}", whole.value, inputs), values) for name in "ba"),
    ]


def _by_key_head(
    whole: DeltaHeads, inputs: int, path: str, keys: range, values: range
) -> list[Outputs]:
    """A key head has [query | key | values | gates] in one module, and [betas | decays] too."""
    group, key_dim, dim = whole.value // whole.key, whole.key_dim, whole.value_dim
    size = 2 * (key_dim + group * dim)
    wide = Projection(f"{path}in_proj_qkvz", whole.key * size, inputs)
    narrow = Projection(f"{path}in_proj_ba", 2 * whole.value, inputs)
    places = [divmod(head, group) for head in values]
    outputs = [
        (wide, shifted(range(key_dim), key * size + at)) for at in (0, key_dim) for key in keys
    ]
    for at in 2 * key_dim, 2 * key_dim + group * dim:
        outputs += [(wide, shifted(range(dim), key * size + at + n * dim)) for key, n in places]
    for at in 0, group:
        outputs += [(narrow, shifted(range(1), key * 2 * group + at + n)) for key, n in places]
    return outputs
