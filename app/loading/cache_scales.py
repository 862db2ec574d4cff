"""The scales that a checkpoint keeps for an FP8 cache, under any quantizer's names."""

import torch
from torch import Tensor

from ..errors import StartupError
from ..ops.quantized import FP8_MAX
from .weights import Weights

_NAMES = (  # within the attention module; {0} is k or v
    "{0}_scale",  # compressed-tensors, and FP8 checkpoints
    "{0}_proj.{0}_scale",  # ModelOpt
    "qkv_proj.{0}_scale",
    "attn.{0}_scale",  # as vLLM saves them
    "kv_scale",  # AutoFP8's older form, one for both
    "{0}_proj.output_scale",  # compressed-tensors' older form
    "qkv_proj.output_scale",
    "{0}_bmm_quantizer._amax",  # ModelOpt before its export: the largest value that it saw
)
# Far beyond what calibration gives. Past them, every key saturates or rounds to zero.
_LEAST, _MOST = 1e-10, 1e8


def load_cache_scales(weights: Weights, module: str, kv_heads: int, own: range) -> Tensor:
    """[key or value, KV head] for this rank's `own` heads. Without any, they are 1."""
    scales = torch.ones(2, kv_heads, dtype=torch.float32)
    for row, letter in zip(scales, "kv", strict=True):
        names = (f"{module}.{name.format(letter)}" for name in _NAMES)
        if name := next(filter(weights.has, names), None):
            row[:] = _read(weights, name, kv_heads) / (FP8_MAX if name.endswith("amax") else 1)
    return scales[:, own.start : own.stop].contiguous().to(weights.ops.device)


def _read(weights: Weights, name: str, kv_heads: int) -> Tensor:
    stored = weights.raw(name).float().flatten()
    if len(stored) not in (1, kv_heads):
        raise StartupError(
            f"The tensor {name} has {len(stored)} scales, but an FP8 cache takes one, or one for "
            f"each of the {kv_heads} key/value heads; drop --kv-cache-dtype."
        )
    if len(wrong := stored[stored.clamp(_LEAST, _MOST) != stored]):
        raise StartupError(
            f"The tensor {name} has a scale of {wrong[0]:g}, which no calibration gives; "
            "drop --kv-cache-dtype."
        )
    return stored
