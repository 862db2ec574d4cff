"""GPTQ and AWQ checkpoints: integer codes in 32-bit words, with a scale and a zero per group."""

import re

import torch
from torch import Tensor

from ...errors import StartupError
from ...ops.quantized import BITS, Kind, Quantized, even_groups
from ..model_config import ModelConfig
from .source import Reader, StoredLayer

KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
# The first GPTQ format subtracts this from each word of zeros.
_ONES = {4: 0x11111111, 8: 0x01010101}


def gptq_reader(config: ModelConfig) -> Reader:
    """GPTQModel's `dynamic` overrides settings by module. The first pattern that matches wins."""
    dynamic, default = config.section("dynamic"), _gptq_reader(config)
    rules = []
    for pattern in dynamic.values:
        if pattern.startswith("-:"):  # left unquantized, as its tensors show
            continue
        try:
            modules = re.compile(pattern.removeprefix("+:"))
        except re.error:
            config.refuse("dynamic", pattern)
        rules.append((modules, _gptq_reader(dynamic.section(pattern).with_defaults(config.values))))

    def read(layer: StoredLayer) -> Quantized | None:
        module = layer.name("qweight").removesuffix(".qweight")
        return next((reader for modules, reader in rules if modules.match(module)), default)(layer)

    return read


def _gptq_reader(config: ModelConfig) -> Reader:
    config.forbid("is_marlin_format", "rotation", "adapter")
    bits, group_size = config.size("bits"), _group_size(config, "group_size")
    if bits not in KINDS:
        config.refuse("bits", bits, "use a GPTQ checkpoint of 4 or 8 bits")
    version = config.text("checkpoint_format", "format", default="gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        config.refuse("checkpoint_format", version, "use a gptq or gptq_v2 checkpoint")
    reordered = config.flag("desc_act")

    def read(layer: StoredLayer) -> Quantized | None:
        if not layer.has("qweight"):
            return None
        outputs, inputs = layer.projection.outputs, layer.projection.inputs
        size, per_word = group_size or inputs, 32 // bits
        count, groups = -(-inputs // size), even_groups(inputs, size, layer.device)
        codes = layer.read("qweight", -(-inputs // per_word), outputs, dtype=torch.int32)
        zeros = layer.read("qzeros", count, -(-outputs // per_word), dtype=torch.int32)
        if layer.has("g_idx") or (reordered and count > 1):
            groups = read_groups(layer, "g_idx", count)
        zeros = unpack(zeros + _ONES[bits] if version == "gptq" else zeros, bits)
        return Quantized(
            KINDS[bits],
            unpack(codes.mT, bits)[..., :inputs],
            layer.read("scales", count, outputs).mT,
            zeros[..., :outputs].mT,
            groups,
        )

    return read


def read_groups(layer: StoredLayer, part: str, count: int) -> Tensor:
    """Each input's group, where act-order has shuffled them."""
    groups = layer.read(part, layer.projection.inputs, dtype=torch.int32).long()
    if groups.min() < 0 or groups.max() >= count:
        raise StartupError(
            f"The tensor {layer.name(part)} names a group beyond the {count} "
            "that there are; download the checkpoint again."
        )
    return groups


def gptq_tensors(matrix: Quantized) -> dict[str, Tensor]:
    """A layer in the first GPTQ format, which every loader knows."""
    bits = BITS[matrix.kind]
    tensors = {
        "qweight": _pack(matrix.codes, bits).T,
        "qzeros": _pack(matrix.zeros.T, bits) - _ONES[bits],
        "scales": matrix.scales.T.half(),
        "g_idx": matrix.groups.int(),
    }
    return {part: tensor.contiguous().cpu() for part, tensor in tensors.items()}


def awq_reader(config: ModelConfig) -> Reader:
    if (bits := config.size("bits", "w_bit")) != 4:
        config.refuse("bits", bits, "use an AWQ checkpoint of 4 bits")
    if (version := config.text("version", "format", default="gemm")).lower() != "gemm":
        config.refuse("version", version, "use an AWQ checkpoint in the GEMM layout")
    if not config.flag("zero_point", default=True):
        config.refuse("zero_point", False)
    group_size = _group_size(config, "group_size", "q_group_size")

    def read(layer: StoredLayer) -> Quantized | None:
        if not layer.has("qweight"):
            return None
        outputs, inputs = layer.projection.outputs, layer.projection.inputs
        size = group_size or inputs
        count = -(-inputs // size)

        def by_output(part: str, rows: int) -> Tensor:
            codes = unpack(layer.read(part, rows, outputs // 8, dtype=torch.int32), 4)
            return torch.unflatten(codes, -1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).mT.contiguous()

        return Quantized(
            "int4",
            by_output("qweight", inputs),
            layer.read("scales", count, outputs).mT,
            by_output("qzeros", count),
            even_groups(inputs, size, layer.device),
        )

    return read


def awq_activation_scales(module: str) -> list[str]:
    """Where AWQ may keep divisors for a module's inputs: an ungated MLP cannot absorb them."""
    parent, _, name = module.rpartition(".")
    follows_activation = name in ("dense_4h_to_h", "c_proj")
    return [f"{parent}.act.scales", f"{parent}.gelu_impl.scales"] if follows_activation else []


def _group_size(config: ModelConfig, *keys: str) -> int | None:
    """None for whole rows."""
    return None if config.number(*keys, default=128) == -1 else config.size(*keys, default=128)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Along each row, from the low bits up."""
    octets = words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _pack(codes: Tensor, bits: int) -> Tensor:
    octets = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    return octets.reshape(-1).view(torch.int32).view(len(codes), -1)
