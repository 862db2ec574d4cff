"""Experts in each format on the tuned path, against the CPU."""

import pytest
import torch

from tailrace.loading.quant.integers import gptq_tensors
from tailrace.ops.quantized import Quantized
from tests.gpu.test_quant_models import assert_agrees_and_repeats
from tests.quant import foreign
from tests.quant.test_experts import LATENT, QWEN, saved
from tests.quant.test_fp8_layouts import declare, save_fp8
from tests.support.variants import OSS, edit_tensors, transposed_experts

pytestmark = pytest.mark.gpu


def test_mxfp4(tmp_path):
    model = saved(tmp_path, "gpt_oss", OSS | {"hidden_size": 64, "intermediate_size": 160})
    foreign.mxfp4(model, tmp_path)
    assert_agrees_and_repeats(tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_block_fp8(fused, tmp_path):
    model_type, config = ("qwen3_moe", QWEN) if fused else ("deepseek_v3", LATENT)
    options = {"config": config, "save_original_format": not fused}
    model = save_fp8(model_type, tmp_path, (128, 128), "_scale_inv", **options)
    transposed_experts(tmp_path, model)
    declare(tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_agrees_and_repeats(tmp_path)


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq(act_order, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            outputs, inputs = tensors.pop(name).shape
            seed = torch.Generator().manual_seed(int(name.split(".")[-3]))  # one for each expert
            order = torch.randperm(inputs, generator=seed) if act_order else torch.arange(inputs)
            codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
            zeros = torch.randint(6, 10, (outputs, inputs // 32), dtype=torch.uint8)
            matrix = Quantized(
                "int4", codes, (torch.rand(zeros.shape) + 1) / 48, zeros, order // 32
            )
            module = name.removesuffix("weight")
            tensors |= {module + part: tensor for part, tensor in gptq_tensors(matrix).items()}
        return tensors

    saved(tmp_path)
    edit_tensors(tmp_path, pack)
    declare(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": act_order})
    assert_agrees_and_repeats(tmp_path)


@pytest.mark.parametrize("kind", ["int8", "nf4", "fp4", "fp8"])
def test_rounding_while_loading(kind, tmp_path):
    saved(tmp_path)
    assert_agrees_and_repeats(tmp_path, quantize=kind)
