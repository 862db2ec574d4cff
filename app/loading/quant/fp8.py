"""FP8 E4M3 checkpoints, with a scale for the tensor, for each row, or for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import StartupError
from ...ops.quantized import Quantized, even_groups
from ..checkpoint import Checkpoint, unscaled_error
from ..model_config import ModelConfig
from .source import StoredLayer

_Block = tuple[int, int]  # the outputs and inputs that share a scale
_DEFAULT_BLOCK = 128, 128
_SCALE_SUFFIXES = "_scale", "_scale_inv", "_weight_scale"  # after the weight's own name
_CURE = "of compressed-tensors checkpoints, use one in FP8"


@dataclass(frozen=True)
class Fp8Reader:
    block: _Block | None  # if the settings state one
    rounds_inputs: bool
    input_limit: float | None = None  # larger inputs saturate

    def __call__(self, layer: StoredLayer) -> Quantized | None:
        name = scale_name(layer.checkpoint, layer.name("weight"))
        if not name:
            return None
        outputs, inputs = layer.projection.outputs, layer.projection.inputs
        codes = layer.read("weight", outputs, inputs, dtype=torch.float8_e4m3fn).view(torch.uint8)
        stored = _read_scales(layer.checkpoint, name).to(layer.device)
        scales, group_size = self._scales_by_row(name, stored, outputs, inputs)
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
            raise _shape_error(scale, scales, f"scales for {len(codes)} experts")
        experts = zip(codes, scales, strict=True)
        return torch.stack([self._scaled(scale, *expert).to(dtype) for expert in experts])

    def _scaled(self, name: str, codes: Tensor, scales: Tensor) -> Tensor:
        outputs, inputs = codes.shape
        if not self.block and scales.shape == (1, inputs):  # experts may be stored transposed
            return codes.float() * scales
        scales, group_size = self._scales_by_row(name, scales, outputs, inputs)
        return codes.float() * scales.repeat_interleave(group_size or inputs, 1)[:, :inputs]

    def _scales_by_row(
        self, name: str, scales: Tensor, outputs: int, inputs: int
    ) -> tuple[Tensor, int | None]:
        """[output, group], and the inputs in a group unless that is all of them."""
        block_outputs, block_inputs = self.block or _DEFAULT_BLOCK
        grid = -(-outputs // block_outputs), -(-inputs // block_inputs)
        # Where the settings state no block, `fp8` means one to transformers and none to vLLM.
        may_be_blocks = self.block or name.endswith("_inv") or scales.numel() > 1
        if may_be_blocks and scales.shape in (grid, (grid[0], 1, grid[1], 1)):  # ModelOpt's
            return scales.view(grid).repeat_interleave(block_outputs, 0)[:outputs], block_inputs
        if not self.block and (scales.numel() == 1 or scales.shape in ((outputs,), (outputs, 1))):
            return scales.view(-1, 1).expand(outputs, 1), None
        raise _shape_error(name, scales, str(list(grid if self.block else (outputs, 1))))


def scale_name(checkpoint: Checkpoint, weight: str) -> str | None:
    names = (weight + suffix for suffix in _SCALE_SUFFIXES)
    return next((name for name in names if name in checkpoint.names), None)


def fp8_reader(config: ModelConfig) -> Fp8Reader:
    """What transformers and vLLM call `fp8`."""
    if (name := config.text("fmt", default="e4m3")) != "e4m3":
        config.refuse("fmt", name)
    if (name := config.text("scale_fmt", default="float")) not in ("float", "ue8m0"):
        config.refuse("scale_fmt", name)
    return Fp8Reader(_block(config, "weight_block_size"), rounds_inputs=True)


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


def compressed_tensors_reader(config: ModelConfig) -> Fp8Reader:
    config.forbid("transform_config")
    sparsity = config.section("sparsity_config")
    if (layout := sparsity.text("format", default="dense")) != "dense":
        sparsity.refuse("format", layout)
    if config.has("quantization_config"):  # the first versions nest it
        config = config.section("quantization_config")
    groups = config.section("config_groups")
    if not groups.values:  # only pruned, or only the cache was quantized
        return Fp8Reader(None, rounds_inputs=False)
    if (layout := config.text("format")) not in ("float-quantized", "naive-quantized"):
        config.refuse("format", layout, _CURE)
    readers = {_group_reader(groups.section(name)) for name in groups.values}
    if len(readers) != 1:
        config.refuse("config_groups", list(groups.values), "use a checkpoint with one FP8 scheme")
    return readers.pop()


def _group_reader(group: ModelConfig) -> Fp8Reader:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for part in (weights, inputs) if inputs.values else (weights,):
        if (name := f"{part.text('type')}{part.size('num_bits')}") != "float8":
            part.refuse("type", name, _CURE)
        if not part.flag("symmetric", default=True):
            part.refuse("symmetric", False)
    strategy = weights.text("strategy", default="tensor")
    if strategy not in ("tensor", "channel", "block"):
        weights.refuse("strategy", strategy)
    return Fp8Reader(_block(weights, "block_structure"), bool(inputs.values))


def _block(config: ModelConfig, key: str) -> _Block | None:
    match config.values.get(key):
        case None:
            return None
        case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
            return outputs, inputs
        case other:
            config.refuse(key, other)


def _read_scales(checkpoint: Checkpoint, name: str) -> Tensor:
    stored = checkpoint.raw(name)
    if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):  # ue8m0: an exponent alone
        return stored.view(torch.float8_e8m0fnu).float()
    return checkpoint.tensor(name, *stored.shape).float()


def _shape_error(name: str, scales: Tensor, wanted: str) -> StartupError:
    return StartupError(
        f"The tensor {name} has shape {list(scales.shape)}, but config.json implies {wanted}."
    )
