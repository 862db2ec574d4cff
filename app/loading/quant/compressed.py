"""compressed-tensors checkpoints: FP8, or integer weights packed into 32-bit words."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...ops.quantized import Quantized, even_groups
from ..model_config import ModelConfig
from .fp8 import Fp8Reader, read_block
from .integers import KINDS, read_groups, unpack
from .source import Reader, StoredLayer

_CURE = "of compressed-tensors checkpoints, use one in FP8, W4A16 or W8A16"


@dataclass(frozen=True)
class _Integers:
    bits: int
    group_size: int | None  # None for whole rows
    symmetric: bool
    reordered: bool


def compressed_tensors_reader(config: ModelConfig) -> Reader:
    config.forbid("transform_config")
    sparsity = config.section("sparsity_config")
    if (layout := sparsity.text("format", default="dense")) != "dense":
        sparsity.refuse("format", layout)
    if config.has("quantization_config"):  # the first versions nest it
        config = config.section("quantization_config")
    section = config.section("config_groups")
    groups = [section.section(name) for name in section.values]
    if not groups:  # only pruned, or only the cache was quantized
        return Fp8Reader(None, rounds_inputs=False)
    if (layout := config.text("format")) == "pack-quantized":
        return partial(_read_integers, [_integers(group) for group in groups])
    if layout not in ("float-quantized", "naive-quantized"):
        config.refuse("format", layout, _CURE)
    readers = set(map(_fp8_reader, groups))
    if len(readers) != 1:
        config.refuse("config_groups", list(section.values), "use a checkpoint with one FP8 scheme")
    return readers.pop()


def _fp8_reader(group: ModelConfig) -> Fp8Reader:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for part in (weights, inputs) if inputs.values else (weights,):
        if (name := f"{part.text('type')}{part.size('num_bits')}") != "float8":
            part.refuse("type", name, _CURE)
        if not part.flag("symmetric", default=True):
            part.refuse("symmetric", False)
    strategy = weights.text("strategy", default="tensor")
    if strategy not in ("tensor", "channel", "block"):
        weights.refuse("strategy", strategy)
    return Fp8Reader(read_block(weights, "block_structure"), bool(inputs.values))


def _integers(group: ModelConfig) -> _Integers:
    group.forbid("input_activations", "output_activations")
    weights = group.section("weights")
    kind, bits = weights.text("type", default="int"), weights.size("num_bits")
    if kind != "int" or bits not in KINDS:
        weights.refuse("type", f"{kind}{bits}", _CURE)
    if (strategy := weights.text("strategy", default="group")) not in ("group", "channel"):
        weights.refuse("strategy", strategy)
    return _Integers(
        bits,
        weights.size("group_size") if strategy == "group" else None,
        weights.flag("symmetric", default=True),
        weights.values.get("actorder") in (True, "group", "dynamic"),
    )


def _read_integers(schemes: list[_Integers], layer: StoredLayer) -> Quantized | None:
    if not layer.has("weight_packed"):
        return None
    outputs, inputs = layer.projection.outputs, layer.projection.inputs

    def columns(scheme: _Integers) -> tuple[int, int]:
        return -(-inputs * scheme.bits // 32), -(-inputs // (scheme.group_size or inputs))

    # Where layers differ in their scheme, their shapes tell which each has.
    stored = layer.raw("weight_packed").shape[-1:] + layer.raw("weight_scale").shape[-1:]
    scheme = next((scheme for scheme in schemes if columns(scheme) == stored), schemes[0])
    bits, (words, count) = scheme.bits, columns(scheme)
    codes = unpack(layer.read("weight_packed", outputs, words, dtype=torch.int32), bits)
    scales = layer.read("weight_scale", outputs, count)
    groups = even_groups(inputs, scheme.group_size or inputs, layer.device)
    if scheme.reordered or (layer.has("weight_g_idx") and layer.raw("weight_g_idx").max() >= 0):
        groups = read_groups(layer, "weight_g_idx", count)
    if scheme.symmetric and not layer.has("weight_zero_point"):
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    else:
        zeros = _zeros(layer, bits, count)
    return Quantized(KINDS[bits], codes[..., :inputs], scales, zeros, groups)


def _zeros(layer: StoredLayer, bits: int, count: int) -> Tensor:
    """Packed along the outputs, or in older checkpoints signed and not packed."""
    outputs, part = layer.projection.outputs, "weight_zero_point"
    if layer.raw(part).dtype == torch.int8:
        signed = layer.read(part, outputs, count, dtype=torch.int8)
        return signed.view(torch.uint8) + (1 << bits - 1)
    words = layer.read(part, -(-outputs * bits // 32), count, dtype=torch.int32)
    return unpack(words.mT, bits)[..., :outputs].mT
