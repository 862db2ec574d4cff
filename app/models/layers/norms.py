"""A model's norms, loaded as its family stores them."""

import torch

from ...loading.weights import Weights
from ...ops.base import Norm
from ..spec import ModelSpec


def load_norm(model: ModelSpec, weights: Weights, name: str, width: int = 0) -> Norm:
    width = width or model.hidden_size
    if model.norm == "offset_rms":  # in 16 bits, adding 1 would round most of a weight away
        stored = weights.whole(f"{name}.weight", width, dtype=torch.float32)
        return Norm(stored.add_(1), None, model.norm_eps)
    return weights.norm(name, width, model.norm_eps, centered=model.norm == "layer")


def unit_norm(model: ModelSpec, weights: Weights) -> Norm:
    """For where only the sum that `Ops.norm` returns is wanted."""
    ones = torch.ones(model.hidden_size, dtype=weights.ops.dtype, device=weights.ops.device)
    return Norm(ones, None, model.norm_eps)
