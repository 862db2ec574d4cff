"""Quantized weights in the families that fuse, reorder, reuse or wrap their matrices."""

from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch

import tailrace
from tailrace.quantizer.dataset import read_pieces
from tailrace.text.tokenizer import Tokenizer
from tests.quant import foreign
from tests.quant.test_formats import PROMPT, answer, assert_matches
from tests.quant.test_quantizer import SMALL, perplexity
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import VARIANTS, edit_tensors

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}


def save(name, folder):
    variant = VARIANTS[name]
    sizes = SIZES | ({"global_head_dim": 64} if name == "gemma4" else {})
    return replace(variant, config=variant.config | sizes, rewrites=[]).save(folder)


@pytest.mark.parametrize("name", ["gemma4", "glm4", "olmo3"])
def test_gptq_with_act_order(name, tmp_path, pool):
    assert_matches(foreign.gptq(save(name, tmp_path), tmp_path, order="shared"), tmp_path, pool)


@pytest.mark.parametrize("name", ["gemma4-experts", "gemma4-small-wrapped", "glm4"])
def test_rounding_while_loading(name, tmp_path):
    model = VARIANTS[name].save(tmp_path)
    output = answer(Offline(tmp_path, quantize="int8"))
    assert 1e-4 < logprob_errors(model, PROMPT, output).mean() < 0.15


@pytest.mark.parametrize("name", ["gemma3-wrapped-as-published", "gemma4", "glm4", "olmo3"])
def test_the_quantizer(name, tmp_path):
    model, text = VARIANTS[name].save(source := tmp_path / "source"), tmp_path / "text.txt"
    text.write_text(topics["types"][:4000], "utf-8")
    out = tmp_path / "out"
    result = tailrace.quantize(source, out, dataset=text, bits=8, group_size=32, **SMALL)
    _, held_out = read_pieces(str(text), Tokenizer.load(out), None, 8, 48)
    assert result.perplexity_before == pytest.approx(perplexity(model, held_out), 1e-3)
    assert logprob_errors(model, PROMPT, answer(Offline(out))).mean() < 0.1


def test_ministral_in_fp8_as_published(tmp_path):
    """Wrapped, with one scale for each matrix and another for its inputs."""
    model, packed = VARIANTS["ministral3-wrapped"].save(tmp_path), {}
    for name, weight in model.model.language_model.layers.named_parameters():
        if weight.dim() == 2:
            module, scale = "language_model.model.layers." + name.removesuffix("weight"), 2**-7
            codes = (weight.data / scale).to(torch.float8_e4m3fn)
            weight.data = codes.float() * scale
            packed[module + "weight"] = codes
            for part in "weight_scale_inv", "activation_scale":
                packed[module + part] = torch.tensor(scale, dtype=torch.bfloat16)
    edit_tensors(tmp_path, lambda tensors: tensors | packed)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert logprob_errors(model, PROMPT, answer(Offline(tmp_path))).mean() < 0.1
