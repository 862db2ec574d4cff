"""MXFP4, as gpt-oss is published: 4-bit floats, with a power of two for every 32."""

import torch

from ...ops.quantized import Quantized, even_groups, powers_of_two
from ..model_config import ModelConfig
from .source import Reader, StoredLayer

_BLOCK = 32


def mxfp4_reader(config: ModelConfig) -> Reader:
    return _read


def _read(layer: StoredLayer) -> Quantized | None:
    if not layer.has("blocks"):
        return None
    outputs, inputs = layer.projection.outputs, layer.projection.inputs
    blocks = -(-inputs // _BLOCK)
    octets = layer.read("blocks", outputs, blocks, _BLOCK // 2, dtype=torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(-3)[..., :inputs]
    exponents = layer.read("scales", outputs, blocks, dtype=torch.uint8)
    scales = powers_of_two(exponents)
    groups = even_groups(inputs, _BLOCK, layer.device)
    return Quantized("mxfp4", codes, scales, torch.zeros_like(exponents), groups)
