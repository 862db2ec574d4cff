"""FP8 E4M3 checkpoints, with a scale for the tensor, for each row, or for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import StartupError
from ...ops.quantized import Quantized, even_groups, powers_of_two
from ..checkpoint import Checkpoint, unscaled_error
from ..model_config import ModelConfig
from .source import StoredLayer

_Block = tuple[int, int]  # the outputs and inputs that share a scale
_DEFAULT_BLOCK = 128, 128
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # ue8m0 scales are an exponent alone
_SCALE_SUFFIXES = "_scale", "_scale_inv", "_weight_scale"  # after the weight's own name


@dataclass(frozen=True)
class Fp8Reader:
    block: _Block | None  # if the settings state one
    rounds_inputs: bool
    input_limit: float | None = None  # larger inputs saturate

    def __call__(self, layer: StoredLayer) -> Quantized | None:
        part = next(filter(layer.has, (f"weight{suffix}" for suffix in _SCALE_SUFFIXES)), None)
        if not part:
            return None
        outputs, inputs = layer.projection.outputs, layer.projection.inputs
        codes = layer.read("weight", outputs, inputs, dtype=torch.float8_e4m3fn).view(torch.uint8)
        first = layer.raw(part)
        dtype = first.dtype if first.dtype in _EXPONENTS else None
        stored = _as_floats(layer.read(part, *first.shape, dtype=dtype))
        scales, group_size = self._scales_by_row(layer.name(part), stored, codes)
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        groups = even_groups(inputs, group_size or inputs, layer.device)
        return Quantized("fp8", codes, scales, zeros, groups, self.rounds_inputs and not group_size)

    def dequantize(self, checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
        """A matrix, or a stack with a matrix for each expert."""
        codes, scale = checkpoint.raw(name), scale_name(checkpoint, name)
        if not scale or codes.dim() not in (2, 3):
            raise unscaled_error(name)
        scales = _read_scales(checkpoint, scale)
        if codes.dim() == 2:
            return self._scaled(scale, codes, scales).to(dtype)
        if scales.numel() == 1:
            scales = scales.view(1).expand(len(codes))
        if len(scales) != len(codes):
            raise _shape_error(scale, scales.shape, f"scales for {len(codes)} experts")
        experts = zip(codes, scales, strict=True)
        return torch.stack([self._scaled(scale, *expert).to(dtype) for expert in experts])

    def _scaled(self, name: str, codes: Tensor, scales: Tensor) -> Tensor:
        inputs = codes.shape[1]
        if not self.block and scales.shape == (1, inputs):  # experts may be stored transposed
            return codes.float() * scales
        scales, group_size = self._scales_by_row(name, scales, codes)
        return codes.float() * scales.repeat_interleave(group_size or inputs, 1)[:, :inputs]

    def _scales_by_row(self, name: str, scales: Tensor, codes: Tensor) -> tuple[Tensor, int | None]:
        """[output, group], and the inputs in a group unless that is all of them."""
        *experts, outputs, inputs = codes.shape
        shape = scales.shape[len(experts) :]
        block_outputs, block_inputs = self.block or _DEFAULT_BLOCK
        grid = -(-outputs // block_outputs), -(-inputs // block_inputs)
        # Where the settings state no block, `fp8` means one to transformers and none to vLLM.
        may_be_blocks = self.block or name.endswith("_inv") or shape.numel() > 1
        if may_be_blocks and shape in (grid, (grid[0], 1, grid[1], 1)):  # ModelOpt's
            by_row = scales.view(*experts, *grid).repeat_interleave(block_outputs, -2)
            return by_row[..., :outputs, :], block_inputs
        if not self.block and (shape.numel() == 1 or shape in ((outputs,), (outputs, 1))):
            return scales.view(*experts, -1, 1).expand(*experts, outputs, 1), None
        raise _shape_error(name, shape, str(list(grid if self.block else (outputs, 1))))


def scale_name(checkpoint: Checkpoint, weight: str) -> str | None:
    names = (weight + suffix for suffix in _SCALE_SUFFIXES)
    return next((name for name in names if name in checkpoint.names), None)


def fp8_reader(config: ModelConfig) -> Fp8Reader:
    """What transformers and vLLM call `fp8`."""
    if (name := config.text("fmt", default="e4m3")) != "e4m3":
        config.refuse("fmt", name)
    if (name := config.text("scale_fmt", default="float")) not in ("float", "ue8m0"):
        config.refuse("scale_fmt", name)
    return Fp8Reader(read_block(config, "weight_block_size"), rounds_inputs=True)


def fbgemm_reader(config: ModelConfig) -> Fp8Reader:
    if not (limit := config.number("activation_scale_ub", default=1200.0)) > 0:
        config.refuse("activation_scale_ub", limit)
    return Fp8Reader(None, rounds_inputs=True, input_limit=limit)


def modelopt_reader(config: ModelConfig) -> Fp8Reader:
    """NVIDIA's. With no `quant_algo`, only the cache was quantized."""
    if config.has("quantization"):
        config = config.section("quantization")
    match (algorithm := config.text("quant_algo", default="FP8")).upper():
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            return Fp8Reader(None, rounds_inputs=True)
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
            return Fp8Reader(_DEFAULT_BLOCK, rounds_inputs=False)
    config.refuse("quant_algo", algorithm, "of ModelOpt checkpoints, use one in FP8")


def read_block(config: ModelConfig, key: str) -> _Block | None:
    match config.values.get(key):
        case None:
            return None
        case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
            return outputs, inputs
        case other:
            config.refuse(key, other)


def _read_scales(checkpoint: Checkpoint, name: str) -> Tensor:
    stored = checkpoint.raw(name)
    return _as_floats(
        stored if stored.dtype in _EXPONENTS else checkpoint.tensor(name, *stored.shape)
    )


def _as_floats(scales: Tensor) -> Tensor:
    return powers_of_two(scales) if scales.dtype in _EXPONENTS else scales.float()


def _shape_error(name: str, shape: torch.Size, wanted: str) -> StartupError:
    return StartupError(
        f"The tensor {name} has shape {list(shape)}, but config.json implies {wanted}."
    )
