"""Checkpoints packed by other projects' code. Each function returns the model they unpack to."""

import copy
import dataclasses
import itertools

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.support import tiny
from tests.support.variants import VARIANTS, edit_tensors

# Packers need multiples of 32. Groups of 64 still end short, and straddle ranks.
_LLAMA = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
_GPT = {"n_embd": 160, "n_inner": 96}
_SIZES = {
    "llama-biases-wide-heads": _LLAMA,
    "mistral-window": _LLAMA,
    "qwen2-window": _LLAMA,
    "qwen3": _LLAMA,
    "gpt2": _GPT,
    "starcoder": _GPT,
    "falcon-7b": {"hidden_size": 224},
    "falcon-40b": {},
    "neox": {"hidden_size": 160, "intermediate_size": 96},
    "bloom": {},
    "t5": {"d_model": 96, "d_kv": 32, "d_ff": 64},
}
FAMILIES = {
    name: dataclasses.replace(VARIANTS[name], config=VARIANTS[name].config | sizes, rewrites=[])
    for name, sizes in _SIZES.items()
}
LLAMA = FAMILIES["llama-biases-wide-heads"]


def layer_matrices(model):
    """Each linear module inside the layers, with a view of its weight as [output, input]."""
    for name, module in model.named_modules():
        if (
            isinstance(module, torch.nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ):
            yield name, module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        elif name.endswith(".experts"):  # fused in memory, and saved one by one
            for index, gate_up in enumerate(module.gate_up_proj.data):
                parts = *gate_up.chunk(2), module.down_proj.data[index]
                for part, weight in zip(("gate", "up", "down"), parts, strict=True):
                    yield f"{name}.{index}.{part}_proj", weight


def _pack_each(matrices, folder, pack, settings):
    """`pack` turns a Linear, its scales and its zeros into a layer of AutoRound's."""
    torch.manual_seed(0)
    packed = {}
    for name, weight in matrices:
        outputs, inputs = weight.shape
        linear, top = torch.nn.Linear(inputs, outputs, bias=False), 2 ** settings["bits"]
        linear.weight.data = weight.contiguous()
        shape = outputs, 1 if settings["group_size"] == -1 else -(-inputs // settings["group_size"])
        scales = (torch.rand(shape) + 1).div(2 * top).half().float()
        layer, unpacked = pack(linear, scales, torch.randint(top * 3 // 8, top * 5 // 8, shape))
        weight.copy_(unpacked)
        packed[name] = layer.state_dict()
    _replace_weights(folder, packed, settings)


def _replace_weights(folder, packed, settings):
    def replace(tensors):
        for name, parts in packed.items():
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return tensors

    edit_tensors(folder, replace)
    tiny.edit_json(folder / "config.json", quantization_config=settings)


def gptq_layer(bits, group_size, inputs, outputs, version="gptq", g_idx=True):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    kind = qlinear_torch_zp if version == "gptq" else qlinear_torch
    layer = kind.QuantLinear(bits, group_size, inputs, outputs, False)
    layer.device = "cpu"
    if g_idx:
        layer.register_buffer("g_idx", torch.arange(inputs).int() // layer.group_size)
    return layer


def unpack_gptq(layer):
    """AutoRound follows g_idx only in square layers, so each input gets a copy of its group."""
    layer = copy.deepcopy(layer).float()
    if hasattr(layer, "g_idx"):
        layer.scales, layer.qzeros = layer.scales[layer.g_idx], layer.qzeros[layer.g_idx]
        layer.group_size = 1
        del layer.g_idx
    return layer(torch.eye(layer.infeatures)).T


def gptq(model, folder, bits=4, size=64, version="gptq", order="plain", matrices=layer_matrices):
    """`order` is plain, absent (no g_idx), shared (by modules of one width) or own.

    Or it is `pairs`: each expert has its own, which its gate and up share.
    """
    modules = itertools.count()

    def pack(linear, scales, zeros):
        outputs, inputs = linear.weight.shape
        layer = gptq_layer(bits, size, inputs, outputs, version, order != "absent")
        layer.pack(linear, scales, zeros, device="cpu")
        if order in ("shared", "own", "pairs"):
            number = inputs if order == "shared" else next(modules) // 3
            seed = torch.Generator().manual_seed(number) if order != "own" else None
            layer.g_idx = layer.g_idx[torch.randperm(inputs, generator=seed)]
        return layer, unpack_gptq(layer)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": False}
    settings |= {"checkpoint_format": version, "desc_act": order not in ("plain", "absent")}
    _pack_each(matrices(model), folder, pack, settings)
    return model


def awq(model, folder):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def pack(linear, scales, zeros):
        layer = WQLinear_GEMM.from_linear(
            linear, 4, 32, scales=scales.T, zeros=zeros.T, device="cpu"
        )
        return layer, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    _pack_each(layer_matrices(model), folder, pack, settings)
    return model


def bnb(model, source, folder, **options):
    import bitsandbytes.functional as functional

    settings = transformers.BitsAndBytesConfig(**options)
    packed = type(model).from_pretrained(source, quantization_config=settings, device_map="cpu")
    for name, weight in layer_matrices(model):
        stored = packed.get_submodule(name).weight
        if stored.dtype == torch.int8:
            weight.copy_(functional.int8_vectorwise_dequant(stored.data, stored.SCB))
        elif stored.dtype == torch.uint8:
            # As one column, since its AVX-512 code is wrong where a block spans two rows.
            state = copy.copy(stored.quant_state)
            state.shape = weight.numel(), 1
            weight.copy_(functional.dequantize_4bit(stored.data, state).view(weight.shape))
    tiny.save(packed, folder)
    return model


def pack_quantized(model, folder, matrices=layer_matrices, old=False, **weights):
    """Integers as compressed-tensors packs them. `old` ones have act-order, and unpacked zeros."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import PackedQuantizationCompressor

    torch.manual_seed(0)
    args = quantization.QuantizationArgs(**{"num_bits": 4, "type": "int"} | weights)
    scheme, packed = quantization.QuantizationScheme(targets=["Linear"], weights=args), {}
    for name, weight in matrices(model):
        (outputs, inputs), top = weight.shape, 2**args.num_bits
        shape = outputs, inputs // (args.group_size if args.strategy == "group" else inputs)
        zeros = torch.randint(-top // 8, top // 8, shape) * (not args.symmetric)
        parts = {"weight": weight.contiguous(), "weight_zero_point": zeros.to(torch.int8)}
        parts["weight_scale"] = (torch.rand(shape) + 1) / (2 * top)
        packed[name] = PackedQuantizationCompressor.compress(parts, scheme)
        weight.copy_(PackedQuantizationCompressor.decompress(packed[name], scheme)["weight"])
        if old:
            scales, usual = parts["weight_scale"], torch.arange(inputs) // args.group_size
            codes, order = (
                weight / scales[:, usual] + zeros[:, usual],
                usual[torch.randperm(inputs)],
            )
            weight.copy_((codes - zeros[:, order]) * scales[:, order])
            packed[name] |= {"weight_g_idx": order.int(), "weight_zero_point": zeros.to(torch.int8)}
    groups = {"all": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    _replace_weights(folder, packed, settings | {"config_groups": groups})
    return model


def mxfp4(model, folder):
    """Random codes for gpt-oss's experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            count, inputs, outputs = weight.shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, lambda ts: {n: t for n, t in (ts | packed).items() if t is not None})
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return model


def fp8(model, folder, rounds_inputs=False, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    number = {"num_bits": 8, "type": "float"}
    inputs = number | {"strategy": "token", "dynamic": True} if rounds_inputs else None
    scheme = {"targets": ["Linear"], "weights": number | weights, "input_activations": inputs}
    settings = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(packed := copy.deepcopy(model), settings)
    for name, weight in layer_matrices(model):
        module = packed.get_submodule(name)
        args, (rows, columns) = (
            module.quantization_scheme.weights,
            module.weight_scale.view(len(module.weight_scale), -1).shape,
        )
        largest = weight.abs().view(rows, len(weight) // rows, columns, -1).amax((1, 3))
        scales, _ = calculate_qparams(-largest, largest, args)
        module.weight_scale.data = scales.view_as(module.weight_scale)
        weight.copy_(quantization.fake_quantize(weight, module.weight_scale.data, None, args))
    simulated = copy.deepcopy(packed)
    compressor = ModelCompressor.from_pretrained_model(
        packed, quantization_format="float-quantized"
    )
    compressor.compress_model(packed)
    tiny.save(packed, folder)
    compressor.update_config(folder)
    return simulated if rounds_inputs else model
