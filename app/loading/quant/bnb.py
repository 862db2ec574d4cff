"""bitsandbytes checkpoints: int8 with a scale per row, and NF4 or FP4 with one per block."""

import json
import math
from functools import partial

import torch
from torch import Tensor

from ...errors import StartupError
from ...ops.quantized import Kind, Quantized, code_values, even_groups
from ..model_config import ModelConfig
from .source import Reader, StoredLayer

_KINDS: tuple[Kind, ...] = "nf4", "fp4"


def bnb_reader(config: ModelConfig) -> Reader:
    name = config.text("bnb_4bit_quant_type", default="fp4")
    if name not in _KINDS:
        config.refuse("bnb_4bit_quant_type", name, "use an nf4 or fp4 checkpoint")
    return _read


def _read(layer: StoredLayer) -> Quantized | None:
    for kind in _KINDS:
        if layer.has(f"weight.quant_state.bitsandbytes__{kind}"):
            return layer.each(partial(_read_4bit, kind=kind))
    return layer.each(_read_int8) if layer.has("SCB") else None


def _read_int8(layer: StoredLayer) -> Quantized:
    outputs, inputs = layer.projection.outputs, layer.projection.inputs
    if layer.has("weight_format") and layer.raw("weight_format").any():
        raise StartupError(
            f"The tensor {layer.name('weight')} is tiled for one GPU generation; "
            "save the model again with a current bitsandbytes."
        )
    codes = layer.read("weight", outputs, inputs, dtype=torch.int8).view(torch.uint8) ^ 128
    scales = layer.read("SCB", outputs)[:, None] / 127
    zeros = torch.full_like(scales, 128, dtype=torch.uint8)
    return Quantized("int8", codes, scales, zeros, even_groups(inputs, inputs, layer.device))


def _read_4bit(layer: StoredLayer, kind: Kind) -> Quantized:
    outputs, inputs = layer.projection.outputs, layer.projection.inputs
    count, state_part = outputs * inputs, f"weight.quant_state.bitsandbytes__{kind}"
    try:
        state = json.loads(bytes(layer.raw(state_part).tolist()))
        block, shape = int(state["blocksize"]), state["shape"]
        scales = _block_scales(layer, -(-count // block), state)
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise StartupError(
            f"The tensor {layer.name(state_part)} is damaged; download the checkpoint again."
        ) from None
    octets = layer.raw("weight").flatten().view(torch.uint8).to(layer.device)  # stored as any type
    if shape != [outputs, inputs] or len(octets) != -(-count // 2):
        raise StartupError(
            f"The tensor {layer.name('weight')} holds {2 * len(octets)} codes for shape {shape}, "
            f"but config.json implies {[outputs, inputs]}."
        )
    table = layer.read("weight.quant_map", 16)
    if not torch.allclose(table, code_values(kind, layer.device), atol=4e-3):
        raise StartupError(f"The tensor {layer.name('weight.quant_map')} is not {kind}'s table.")
    codes = torch.stack([octets >> 4, octets & 15], 1).flatten()[:count].view(outputs, inputs)
    size = math.gcd(block, inputs)  # blocks run on from one row into the next
    scales = scales.repeat_interleave(block // size)[: count // size].view(outputs, -1)
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    return Quantized(kind, codes, scales, zeros, even_groups(inputs, size, layer.device))


def _block_scales(layer: StoredLayer, blocks: int, state: dict[str, float]) -> Tensor:
    """Double quantization stores the scales as 8-bit codes, in blocks of their own."""
    if "nested_blocksize" not in state:
        return layer.read("weight.absmax", blocks)
    size = int(state["nested_blocksize"])
    codes = layer.read("weight.absmax", blocks, dtype=torch.uint8)
    outer = layer.read("weight.nested_absmax", -(-blocks // size)).repeat_interleave(size)[:blocks]
    return layer.read("weight.nested_quant_map", 256)[codes.int()] * outer + state["nested_offset"]
