"""The one form that every quantized format is read into, and that back ends pack from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal["int4", "int8", "nf4", "fp4", "mxfp4", "fp8"]

BITS: dict[Kind, int] = {"int4": 4, "nf4": 4, "fp4": 4, "mxfp4": 4, "int8": 8, "fp8": 8}
FP8_MAX = 448.0
RUN_LENGTHS = (32, 64, 128)

# What each code stands for, as bitsandbytes and the OCP's microscaling formats define it.
_FP4_MAGNITUDES = [sixteenths / 192 for sixteenths in (0, 1, 128, 192, 64, 96, 32, 48)]
TABLES: dict[Kind, list[float]] = {
    "nf4": [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
    ],
    "fp4": [sign * magnitude for sign in (1, -1) for magnitude in _FP4_MAGNITUDES],
    "mxfp4": [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)],
}


@dataclass(frozen=True)
class Quantized:
    """weight[o, i] = (value of codes[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]].

    A code takes a whole byte here, so this form lasts only while one layer loads. While
    experts load, the tensors have one more dimension in front; back ends never see that.
    """

    kind: Kind
    codes: Tensor  # uint8 [output, input]
    scales: Tensor  # float32 [output, group]
    zeros: Tensor  # uint8 [output, group]; 0 unless the codes are integers
    groups: Tensor  # int64 [input]
    rounds_inputs: bool = False  # to FP8, token by token; there is then one group

    def select(self, outputs: slice, inputs: slice = slice(None)) -> "Quantized":
        rows = self.map(lambda tensor: tensor[..., outputs, :])
        return replace(rows, codes=rows.codes[..., inputs], groups=self.groups[..., inputs])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Change the three tensors that have a row for each output."""
        codes, scales, zeros = map(change, (self.codes, self.scales, self.zeros))
        return replace(self, codes=codes, scales=scales, zeros=zeros)

    def padded(self, outputs: int) -> "Quantized":
        """With rows of zeros below."""
        return self.map(lambda tensor: F.pad(tensor, (0, 0, 0, outputs - len(tensor))))

    def stacks_with(self, other: "Quantized") -> bool:
        first, second = ((m.kind, m.rounds_inputs, m.scales.shape[-1]) for m in (self, other))
        same_groups = self.groups is other.groups or torch.equal(self.groups, other.groups)
        return first == second and same_groups

    def dequantize(self) -> Tensor:
        values = code_values(self.kind, self.codes.device)[self.codes.int()]
        return (values - self.zeros[:, self.groups]) * self.scales[:, self.groups]


def code_values(kind: Kind, device: torch.device) -> Tensor:
    if kind in TABLES:
        return torch.tensor(TABLES[kind], device=device)
    codes = torch.arange(2 ** BITS[kind], device=device).to(torch.uint8)
    return (codes.view(torch.float8_e4m3fn) if kind == "fp8" else codes).float()


def powers_of_two(exponents: Tensor) -> Tensor:
    """Scales in E8M0, which is a float32's exponent alone."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def even_groups(inputs: int, size: int, device: torch.device) -> Tensor:
    """The last group may be short."""
    return torch.arange(inputs, device=device) // size


def stack(parts: Sequence[Quantized]) -> Quantized:
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts], -2),
        scales=torch.cat([part.scales for part in parts], -2),
        zeros=torch.cat([part.zeros for part in parts], -2),
    )


@dataclass(frozen=True)
class Runs:
    """A matrix whose columns are sorted by group, and padded into equal runs with a scale each.

    This hides act-order, short groups and groups that straddle ranks from the matmuls.
    """

    length: int
    codes: Tensor  # [output, run * length]
    scales: Tensor  # [output, run]
    zeros: Tensor
    order: Tensor | None  # each column's input, or -1; None if only the end is padded


def in_runs(matrix: Quantized, multiple: int = 1) -> Runs:
    """Pads the columns to a `multiple`, which is a power of two."""
    groups = matrix.groups.cpu().numpy()  # torch would wake its threads, even for so few values
    inputs, device = groups.argsort(kind="stable"), matrix.codes.device
    present, sizes = np.unique(groups, return_counts=True)

    def bits(length: int) -> int:
        return int((-(-sizes // length)).sum()) * (length * BITS[matrix.kind] + 32)

    length = min(RUN_LENGTHS, key=bits)
    run_counts = -(-sizes // length)
    padding = run_counts * length - sizes
    places = np.arange(len(inputs)) + (padding.cumsum() - padding).repeat(sizes)
    width = -(-int(run_counts.sum()) * length // multiple) * multiple
    run_groups = torch.from_numpy(present.repeat(run_counts))
    run_groups = F.pad(run_groups, (0, width // length - len(run_groups))).to(device)

    if np.array_equal(places, inputs):
        order, codes = None, F.pad(matrix.codes, (0, width - len(inputs)))
    else:
        sources = np.full(width, -1, np.int64)
        sources[places] = inputs
        order = torch.from_numpy(sources).to(device)
        codes = matrix.codes[:, order]
    return Runs(length, codes, matrix.scales[:, run_groups], matrix.zeros[:, run_groups], order)
