"""What cannot be served is refused by name, and nothing loads wrongly in silence."""

import pytest
import torch

from tailrace.errors import StartupError
from tests.quant import foreign
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import edit_tensors

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
UP = "model.layers.1.mlp.up_proj"


def compressed(layout, **weights):
    groups = {"all": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.fixture
def folder(tmp_path):
    foreign.gptq(foreign.LLAMA.save(tmp_path), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method to 'hqq'.*use one of awq"),
        ({"bits": 4}, "lacks quant_method"),
        ("gptq", "sets quantization_config to 'gptq'"),
        (None, "lacks the tensor .*q_proj.weight"),
        (GPTQ | {"bits": 3}, "bits to 3.*4 or 8 bits"),
        (GPTQ | {"bits": 8}, r"q_proj.qweight has shape \[12, 96\]"),
        (GPTQ | {"group_size": 0}, "group_size to 0"),
        (GPTQ | {"group_size": 32}, "q_proj.qzeros has shape"),
        (GPTQ | {"dynamic": {".*up_proj": {"bits": 3}}}, "dynamic.*bits to 3"),
        (GPTQ | {"dynamic": {"(": {}}}, "sets dynamic to"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"quant_method": "awq"}, "q_proj.qweight has shape"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "'gemv'.*GEMM"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, "'af4'"),
        (compressed("pack-quantized", type="int", num_bits=3), "'int3'"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "'nvfp4-pack-quantized'"),
        (compressed("naive-quantized", type="int", num_bits=8), "'int8'"),
    ],
)
def test_settings(folder, settings, message):
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(StartupError, match=message):
        Offline(folder)


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("g_idx", torch.full((96,), 2, dtype=torch.int32), "names a group beyond"),
        ("g_idx", None, "lacks the tensor"),
        ("scales", None, "lacks the tensor"),
        ("qzeros", torch.zeros(2, 20), "stored as torch.float32"),
    ],
)
def test_tensors(folder, part, tensor, message):
    tiny.edit_json(folder / "config.json", quantization_config=GPTQ | {"desc_act": True})
    change = {f"{UP}.{part}": tensor}
    edit_tensors(folder, lambda ts: {n: t for n, t in (ts | change).items() if t is not None})
    with pytest.raises(StartupError, match=message) as refusal:
        Offline(folder)
    assert f"mlp.up_proj.{part}" in str(refusal.value)


def test_flags(folder, tiny_folder):
    with pytest.raises(StartupError, match="already quantized, as gptq; drop --quantize"):
        Offline(folder, quantize="nf4")
    with pytest.raises(StartupError, match="--quantize awq needs a checkpoint"):
        Offline(tiny_folder, quantize="awq")
    with pytest.raises(StartupError, match=r"--quantize must be one of .*not eetq"):
        Offline(tiny_folder, quantize="eetq")


def test_fp8_on_the_transformers_path(tmp_path):
    tiny.save(tiny.random_model("ernie4_5", **foreign.LLAMA.config | {"pad_token_id": 0}), tmp_path)
    with pytest.raises(StartupError, match="without --quantize fp8"):
        Offline(tmp_path, quantize="fp8")
