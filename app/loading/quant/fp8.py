"""FP8 E4M3 checkpoints, with a scale for the tensor, for each row, or for each block."""

from functools import partial

import torch

from ...ops.quantized import Quantized, even_groups
from ..model_config import ModelConfig
from .source import Reader, StoredLayer

_Block = tuple[int, int] | None  # the outputs and inputs that share a scale, if not whole rows
_CURE = "of compressed-tensors checkpoints, use one in FP8"


def compressed_tensors_reader(config: ModelConfig) -> Reader:
    config.forbid("transform_config")
    sparsity = config.section("sparsity_config")
    if (layout := sparsity.text("format", default="dense")) != "dense":
        sparsity.refuse("format", layout)
    if (layout := config.text("format")) not in ("float-quantized", "naive-quantized"):
        config.refuse("format", layout, _CURE)
    groups = config.section("config_groups")
    schemes = {_scheme(groups.section(name)) for name in groups.values}
    if len(schemes) != 1:
        config.refuse("config_groups", list(groups.values), "use a checkpoint with one FP8 scheme")
    return partial(_read, *schemes.pop())


def fp8_reader(config: ModelConfig) -> Reader:
    """What transformers and vLLM call `fp8` and `fbgemm_fp8`."""
    if (name := config.text("fmt", default="e4m3")) != "e4m3":
        config.refuse("fmt", name)
    return partial(_read, _block(config, "weight_block_size"), True)


def _scheme(group: ModelConfig) -> tuple[_Block, bool]:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for part in (weights, inputs) if inputs.values else (weights,):
        if (name := f"{part.text('type')}{part.size('num_bits')}") != "float8":
            part.refuse("type", name, _CURE)
        if not part.flag("symmetric", default=True):
            part.refuse("symmetric", False)
    strategy = weights.text("strategy", default="tensor")
    if strategy not in ("tensor", "channel", "block"):
        weights.refuse("strategy", strategy)
    return _block(weights, "block_structure"), bool(inputs.values)


def _block(config: ModelConfig, key: str) -> _Block:
    match config.values.get(key):
        case None:
            return None
        case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
            return outputs, inputs
        case other:
            config.refuse(key, other)


def _read(block: _Block, rounds_inputs: bool, layer: StoredLayer) -> Quantized | None:
    part = next(filter(layer.has, ("weight_scale", "weight_scale_inv")), None)
    if not part:
        return None
    outputs, inputs = layer.projection.outputs, layer.projection.inputs
    codes = layer.read("weight", outputs, inputs, dtype=torch.float8_e4m3fn).view(torch.uint8)
    if block:
        height, width = block
        scales = layer.read(part, -(-outputs // height), -(-inputs // width))
        scales = scales.repeat_interleave(height, 0)[:outputs]
    else:
        stored, width = layer.raw(part), inputs
        shape = stored.shape if stored.numel() == 1 else (outputs, 1)
        scales = layer.read(part, *shape).view(-1, 1).expand(outputs, 1)
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    groups = even_groups(inputs, width, layer.device)
    return Quantized("fp8", codes, scales, zeros, groups, rounds_inputs and not block)
