"""Checkpoints that other projects packed give the logprobs of what those projects unpack."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tailrace.errors import StartupError
from tests.quant import foreign
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS, edit_tensors

PROMPT = PROMPTS[2]
FOUR_BITS = {"load_in_4bit": True}
NF4 = FOUR_BITS | {"bnb_4bit_quant_type": "nf4"}
BNB = {
    "int8": {"load_in_8bit": True},
    "nf4": NF4,
    "fp4": FOUR_BITS,
    "nf4-double": NF4 | {"bnb_4bit_use_double_quant": True},
    "fp4-double": FOUR_BITS | {"bnb_4bit_use_double_quant": True},
}


def answer(engine):
    """Alone, and again among others in small chunks, which must change nothing."""
    scores = engine.ready.decoder_start is None
    [alone] = engine.run([PROMPT], 4, score=scores)
    assert engine.reset(budget=None if not scores else 13).run(PROMPTS[1:], 4, scores)[1] == alone
    return alone


def assert_matches(model, folder, pool=None, **settings):
    outputs = [answer(Offline(folder, **settings))]
    outputs += pool.run(2, answer, folder, **settings)[:1] if pool else []
    for output in outputs:
        assert logprob_errors(model, PROMPT, output).max() < 2e-3


@pytest.mark.parametrize("family", foreign.FAMILIES)
def test_gptq_with_act_order_in_every_family(family, tmp_path, pool):
    model = foreign.gptq(foreign.FAMILIES[family].save(tmp_path), tmp_path, order="shared")
    assert_matches(model, tmp_path, pool)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 8},
        {"version": "gptq_v2"},
        {"version": "gptq_v2", "bits": 8, "size": -1},
        {"size": 32, "order": "absent"},
        {"size": 16},
        {"order": "own"},
    ],
    ids=str,
)
def test_gptq_variants(options, tmp_path, pool):
    model = foreign.gptq(foreign.LLAMA.save(tmp_path), tmp_path, **options)
    assert_matches(model, tmp_path, pool)


def test_gptq_of_the_head_and_of_only_some_modules(tmp_path, pool):
    def matrices(model):
        yield "lm_head", model.lm_head.weight.data
        yield from (pair for pair in foreign.layer_matrices(model) if "k_proj" not in pair[0])

    model = tiny.random_model("llama", **foreign.LLAMA.config | {"vocab_size": 288})
    foreign.gptq(model, tiny.save(model, tmp_path), matrices=matrices)
    assert_matches(model, tmp_path, pool)


def test_gptqmodel_with_settings_for_some_modules(tmp_path):
    def only(*words):
        return lambda model: (
            (name, weight)
            for name, weight in foreign.layer_matrices(model)
            if any(word in name for word in words)
        )

    model = foreign.LLAMA.save(tmp_path)
    foreign.gptq(model, tmp_path, bits=8, size=32, matrices=only("1.mlp.up", "1.self_attn.q"))
    foreign.gptq(model, tmp_path, size=32, matrices=only("0.mlp.up"))
    foreign.gptq(model, tmp_path, matrices=only("gate", "down", "v_proj"))
    dynamic = {
        r"-:.*\.k_proj": {},
        r"+:model\.layers\.1\..*(up|q)_proj": {"bits": 8, "group_size": 32},
        r".*up_proj": {"group_size": 32},
    }
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "dynamic": dynamic}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_matches(model, tmp_path)


def test_the_files_that_autogptq_wrote(tmp_path):
    model = foreign.gptq(foreign.FAMILIES["qwen3"].save(tmp_path), tmp_path)
    tiny.edit_json(tmp_path / "config.json", ["quantization_config"])
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    edit_tensors(tmp_path, lambda ts: ts | {"model.layers.0.mlp.up_proj.bias": torch.zeros(160)})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    assert_matches(model, tmp_path, quantize="gptq")


@pytest.mark.parametrize("family", ["qwen2-window", "falcon-7b", "gpt2"])
def test_awq(family, tmp_path, pool):
    assert_matches(foreign.awq(foreign.FAMILIES[family].save(tmp_path), tmp_path), tmp_path, pool)


@pytest.mark.parametrize(("family", "name"), [("falcon-7b", "act"), ("bloom", "gelu_impl")])
def test_awq_with_scaled_activations(family, name, tmp_path, pool):
    model = foreign.awq(foreign.FAMILIES[family].save(tmp_path), tmp_path)
    mlp = model.transformer.h[1].mlp
    scales = torch.rand(mlp.dense_4h_to_h.in_features) + 0.5
    getattr(mlp, name).register_forward_hook(lambda _, __, output: output / scales)
    edit_tensors(tmp_path, lambda ts: ts | {f"transformer.h.1.mlp.{name}.scales": scales})
    assert_matches(model, tmp_path, pool)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "llama-biases-wide-heads") for name in BNB),
        ("nf4", "gpt2"),
        ("int8", "gpt2"),
        ("nf4-double", "t5"),
    ],
)
def test_bitsandbytes(name, family, tmp_path, pool):
    """In these sizes, blocks run on from one row into the next."""
    source, folder = tmp_path / "source", tmp_path / "packed"
    model = foreign.bnb(VARIANTS[family].save(source), source, folder, **BNB[name])
    assert_matches(model, folder, pool)


def test_the_pickles_that_old_bitsandbytes_wrote(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "packed"
    model = foreign.bnb(foreign.LLAMA.save(source), source, folder, **BNB["int8"])
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    layouts = [name.replace("SCB", "weight_format") for name in tensors if name.endswith("SCB")]
    torch.save(tensors | dict.fromkeys(layouts, "row"), folder / "pytorch_model.bin")
    assert_matches(model, folder)
    torch.save(tensors | dict.fromkeys(layouts, "col_ampere"), folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="tiled for one GPU"):
        Offline(folder)


@pytest.mark.parametrize(
    "weights",
    [
        {"group_size": 32},
        {"group_size": 32, "symmetric": False, "old": True},
        {"strategy": "channel", "num_bits": 8, "symmetric": False},
    ],
    ids=str,
)
def test_integers_that_compressed_tensors_packed(weights, tmp_path, pool):
    model = foreign.pack_quantized(foreign.LLAMA.save(tmp_path), tmp_path, **weights)
    assert_matches(model, tmp_path, pool)


@pytest.mark.parametrize(
    "weights",
    [
        {"strategy": "tensor"},
        {"strategy": "channel"},
        {"strategy": "block", "block_structure": [16, 32]},
    ],
    ids=lambda weights: weights["strategy"],
)
def test_fp8_weights(weights, tmp_path, pool):
    model = foreign.fp8(foreign.LLAMA.save(tmp_path / "source"), tmp_path, **weights)
    assert_matches(model, tmp_path, pool)


def test_fp8_weights_and_inputs(tmp_path):
    """An input that rounds the other way moves the rest of its text, so only most can match."""
    model = foreign.LLAMA.save(tmp_path / "source")
    simulated = foreign.fp8(model, tmp_path, rounds_inputs=True, strategy="channel")
    prompts = [PROMPT[start : start + 4] for start in range(9)]
    outputs = Offline(tmp_path).run(prompts, 1, score=True)
    errors = [logprob_errors(simulated, *pair).max() for pair in zip(prompts, outputs, strict=True)]
    assert torch.stack(errors).median() < 2e-3


def test_fp8_as_transformers_names_it(tmp_path):
    weights = {"strategy": "block", "block_structure": [16, 32]}
    model = foreign.fp8(foreign.LLAMA.save(tmp_path / "source"), tmp_path, **weights)
    edit_tensors(tmp_path, lambda ts: {n.replace("_scale", "_scale_inv"): t for n, t in ts.items()})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_rounding_while_loading_matches_bitsandbytes(name, tmp_path, pool):
    model = tiny.tiny_llama(hidden_size=192, intermediate_size=320)
    source = tiny.save(model, tmp_path / "source")
    foreign.bnb(model, source, tmp_path / "packed", **BNB[name])
    assert_matches(model, source, pool, quantize=name)


def test_rounding_while_loading_matches_compressed_tensors(tmp_path):
    model = foreign.LLAMA.save(source := tmp_path / "source")
    foreign.fp8(model, tmp_path, rounds_inputs=True, strategy="channel")
    assert answer(Offline(source, quantize="fp8")) == answer(Offline(tmp_path))


@pytest.mark.parametrize("family", ["gpt2", "santacoder", "falcon-40b", "bloom", "flan-t5"])
def test_int8_while_loading_stays_close_and_is_smaller(family, tmp_path, pool):
    model = VARIANTS[family].save(tmp_path)
    engine = Offline(tmp_path, quantize="int8")
    for output in (answer(engine), pool.run(2, answer, tmp_path, quantize="int8")[0]):
        assert 1e-4 < logprob_errors(model, PROMPT, output).mean() < 0.1
    assert engine.ready.weight_bytes < 0.8 * Offline(tmp_path).ready.weight_bytes


@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_the_transformers_path_uses_bitsandbytes(name, tmp_path):
    sizes = {"hidden_size": 192, "head_dim": 32, "intermediate_size": 320, "pad_token_id": 0}
    model = tiny.random_model("ernie4_5", **foreign.LLAMA.config | sizes)
    source, folder = tiny.save(model, tmp_path / "source"), tmp_path / "packed"
    dense_bytes = Offline(source).ready.weight_bytes
    foreign.bnb(model, source, folder, **BNB[name])
    for engine in (Offline(source, quantize=name), Offline(folder)):
        [output] = engine.run([PROMPT], 4, score=True)
        assert logprob_errors(model, PROMPT, output).mean() < (0.1 if name == "int8" else 1e-3)
        assert engine.ready.weight_bytes < 0.6 * dense_bytes
        assert engine.ready.reuses_prefixes


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_the_transformers_path_refuses_blocks_that_bitsandbytes_would_misread(tmp_path):
    model = tiny.random_model("ernie4_5", **foreign.LLAMA.config | {"pad_token_id": 0})
    with pytest.raises(StartupError, match="no multiple of 64"):
        Offline(tiny.save(model, tmp_path), quantize="nf4")
