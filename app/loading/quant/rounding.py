"""Rounds a matrix to the nearest values of a format, as `--quantize` does while loading."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.quantized import FP8_MAX, TABLES, Kind, Quantized, code_values, even_groups, stack

_TABLE_GROUP = 64  # bitsandbytes' block
_INT8_GROUP = 128  # the matmuls keep a scale for this many anyway
_PIECE = 2**24  # weights that are in float32 at once


def round_to_nearest(weight: Tensor, kind: Kind, device: torch.device) -> Quantized:
    pieces = weight.split(max(_PIECE // weight.shape[1], 1))
    return stack([_round(piece.to(device).float(), kind) for piece in pieces])


def _round(weight: Tensor, kind: Kind) -> Quantized:
    (outputs, inputs), device = weight.shape, weight.device
    size = inputs if kind == "fp8" else _TABLE_GROUP if kind in TABLES else _INT8_GROUP
    groups = F.pad(weight, (0, -inputs % size)).contiguous().view(outputs, -1, size)
    largest = groups.abs().amax(2).clamp(min=1e-30)
    if kind in TABLES:
        values, order = code_values(kind, device).sort(stable=True)
        scales, zero, between = largest, 0, (values[1:] + values[:-1]) / 2
        ranks = torch.bucketize(groups * (1 / scales[:, :, None]), between, out_int32=True)
        codes = order.to(torch.uint8)[ranks]
    elif kind == "fp8":
        scales, zero = largest / FP8_MAX, 0
        codes = (groups / scales[:, :, None]).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scales, zero = largest / 127, 128
        codes = (groups / scales[:, :, None]).round_().add_(zero).to(torch.uint8)
    return Quantized(
        kind,
        codes.flatten(1)[:, :inputs],
        scales,
        torch.full_like(scales, zero, dtype=torch.uint8),
        even_groups(inputs, size, device),
        rounds_inputs=kind == "fp8",
    )
