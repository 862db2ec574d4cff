"""FP8 as each tool declares it gives the logprobs of the scaled weights, on both paths."""

import json

import pytest
import torch
import transformers

from tests.models.test_checkpoints import assert_serves
from tests.models.test_refusals import assert_refused
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, edit_tensors

SIZES = tiny.LLAMA | {"hidden_size": 144, "intermediate_size": 160, "num_hidden_layers": 1}
SIZES |= {"num_experts": 3, "num_experts_per_tok": 2}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
WEIGHT_ONLY = {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
COMPRESSED = {"format": "float-quantized", "config_groups": {"all": WEIGHT_ONLY}}


def save_fp8(
    model_type, folder, block=None, suffix="_scale", encode=torch.clone, config=SIZES, **options
):
    """Returns the model that the codes stand for. Scales are powers of two, as in ue8m0."""
    model, packed = tiny.random_model(model_type, **config), {}
    tiny.save(model, folder, **options)

    def round_weights(tensors):
        for name, weight in tensors.items():
            if ".layers." not in name or weight.dim() == 1 or "gate.weight" in name:
                continue
            *experts, outputs, inputs = weight.shape
            rows, columns = block or (outputs, inputs)
            grid = *experts, -(-outputs // rows), -(-inputs // columns)
            scales = torch.randint(-8, -4, grid).float().exp2()
            each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            each = each[..., :outputs, :inputs]
            packed[name] = (weight / each).to(torch.float8_e4m3fn)
            packed[name + suffix] = encode(scales if block else scales.squeeze())
            tensors[name] = packed[name].float() * each
        return tensors

    edit_tensors(folder, round_weights)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    edit_tensors(folder, lambda tensors: tensors | packed)
    return model


def declare(folder, settings, key="quantization_config"):
    tiny.edit_json(folder / "config.json", **{key: settings})


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "olmoe"])
@pytest.mark.parametrize(
    "encode",
    [
        torch.clone,
        lambda scales: scales.to(torch.float8_e8m0fnu),
        lambda scales: (scales.log2() + 127).to(torch.uint8),
    ],
    ids=["float", "ue8m0", "ue8m0-bytes"],
)
def test_the_default_block(model_type, encode, tmp_path):
    model = save_fp8(model_type, tmp_path, (128, 128), "_scale_inv", encode)
    declare(tmp_path, {"quant_method": "fp8"})
    assert_serves(model, tmp_path)


@pytest.mark.parametrize("settings", [COMPRESSED, {"quantization_config": COMPRESSED}])
def test_compression_config(settings, tmp_path):
    model = save_fp8("llama", tmp_path)
    declare(tmp_path, settings, "compression_config")
    assert_serves(model, tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_modelopt_experts_keep_their_scales(fused, tmp_path):
    model = save_fp8("olmoe", tmp_path, save_original_format=not fused)
    assert_refused(tmp_path, "is stored as float8")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    assert_serves(model, tmp_path)
    edit_tensors(
        tmp_path, lambda ts: {n: t for n, t in ts.items() if not ("experts" in n and "_scale" in n)}
    )
    assert_refused(tmp_path, "is stored as float8")


def test_modelopt_in_a_native_family(tmp_path):
    save_fp8("llama", tmp_path)
    assert_refused(tmp_path, "q_proj.weight is stored as float8")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    outputs = Offline(tmp_path).run(PROMPTS[2:3], 2)
    tiny.edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    assert_refused(tmp_path, "quant_algo to 'NVFP4'")
    declare(tmp_path, {"quant_method": "fp8"})
    assert Offline(tmp_path).run(PROMPTS[2:3], 2) == outputs


def test_modelopt_blocks(tmp_path):
    model = save_fp8("llama", tmp_path, (128, 128), encode=lambda scales: scales[:, None, :, None])
    declare(tmp_path, {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"})
    assert_serves(model, tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "ernie4_5"])
def test_fbgemm_caps_the_scale_of_inputs(model_type, tmp_path):
    """An input that rounds the other way moves the rest of its text, so only most can match."""

    def as_fbgemm_does(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True).clamp(max=0.5) / 448
        codes = (inputs[0] / scale).clamp(-448, 448)
        return scale * (codes.to(torch.float8_e4m3fn).float() if model_type == "llama" else codes)

    model = save_fp8(model_type, tmp_path)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(as_fbgemm_does)
    declare(tmp_path, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 0.5})
    prompts = [PROMPTS[2][start : start + 4] for start in range(9)]
    outputs = Offline(tmp_path).run(prompts, 1, score=True)
    errors = [logprob_errors(model, *pair).max() for pair in zip(prompts, outputs, strict=True)]
    assert torch.stack(errors).median() < 2e-3
