"""Experts in each published format give the logprobs of the weights that the codes stand for."""

import pytest
import transformers

from tailrace.loading import experts
from tests.models.test_refusals import assert_refused
from tests.quant import foreign
from tests.quant.test_formats import PROMPT, answer
from tests.quant.test_fp8_layouts import declare, save_fp8
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import DEEPSEEK, OSS, QWEN_MOE, edit_tensors, transposed_experts

# Packers need multiples of 32. On two and three ranks, a shard splits a group.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 160}
QWEN = QWEN_MOE | SIZES | {"head_dim": 16, "num_experts": 5, "num_hidden_layers": 1}
LATENT = DEEPSEEK | SIZES | {"q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 16, "num_hidden_layers": 2, "n_routed_experts": 8}
EXPERT = "model.layers.0.mlp.experts"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """In this process, a layer's experts are read in several batches, as a real model's are."""
    monkeypatch.setattr(experts, "_BATCH", 25_000)


def saved(folder, model_type="qwen3_moe", config=QWEN, **options):
    tiny.save(model := tiny.random_model(model_type, **config), folder, **options)
    return model


def assert_matches(model, folder, pool, **settings):
    """Returns the size of the weights."""
    engine = Offline(folder, **settings)
    shared = [pool.run(ranks, answer, folder, **settings)[0] for ranks in (2, 3)]
    for output in (answer(engine), *shared):
        assert logprob_errors(model, PROMPT, output).max() < 2e-3
    return engine.ready.weight_bytes


def only(word):
    return lambda model: (pair for pair in foreign.layer_matrices(model) if word in pair[0])


PACKERS = {
    "gptq": foreign.gptq,
    "gptq-act-order": lambda *place: foreign.gptq(*place, order="pairs", matrices=only("experts")),
    "gptq-down-only": lambda *place: foreign.gptq(*place, matrices=only("down")),
    "awq": foreign.awq,
    "compressed-tensors": lambda *place: foreign.pack_quantized(*place, group_size=32),
}


@pytest.mark.parametrize("name", PACKERS)
def test_4_bits(name, tmp_path, pool):
    model = saved(tmp_path)
    dense_bytes = Offline(tmp_path).ready.weight_bytes
    size = assert_matches(PACKERS[name](model, tmp_path), tmp_path, pool)
    assert size < (0.9 if name == "gptq-down-only" else 0.55) * dense_bytes


def test_latent_attention_and_a_router_in_4_bits(tmp_path, pool):
    def matrices(model):
        yield "model.layers.1.mlp.gate", model.model.layers[1].mlp.gate.weight.data
        yield from (pair for pair in foreign.layer_matrices(model) if "kv_a" not in pair[0])

    model = saved(tmp_path, "deepseek_v3", LATENT)
    foreign.pack_quantized(model, tmp_path, matrices, group_size=32, symmetric=False)
    assert_matches(model, tmp_path, pool)


@pytest.mark.parametrize(
    ("model_type", "config", "layout"),
    [
        ("deepseek_v3", LATENT, "separate"),
        ("qwen3_moe", QWEN, "fused"),
        ("qwen3_moe", QWEN, "transposed"),
    ],
)
def test_block_fp8(model_type, config, layout, tmp_path, pool):
    options = {"config": config, "save_original_format": layout == "separate"}
    model = save_fp8(model_type, tmp_path, (128, 128), "_scale_inv", **options)
    if layout == "transposed":
        transposed_experts(tmp_path, model)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    declare(tmp_path, settings | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]})
    assert_matches(model, tmp_path, pool)


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_with_a_scale_for_each_expert(fused, tmp_path):
    model = save_fp8("mixtral", tmp_path, save_original_format=not fused)
    assert_refused(tmp_path, "is stored as float8")
    weights = {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}
    settings = {"format": "float-quantized", "config_groups": {"all": weights}}
    declare(tmp_path, settings | {"quant_method": "compressed-tensors"})
    assert logprob_errors(model, PROMPT, answer(Offline(tmp_path))).max() < 2e-3


def test_mxfp4(tmp_path, pool):
    model = saved(tmp_path, "gpt_oss", OSS | {"hidden_size": 64, "intermediate_size": 160})
    dense_bytes = Offline(tmp_path).ready.weight_bytes
    foreign.mxfp4(model, tmp_path)
    assert assert_matches(model, tmp_path, pool) < 0.5 * dense_bytes


@pytest.mark.parametrize("layout", ["separate", "fused", "stored"])
def test_nf4_is_that_of_bitsandbytes_and_spares_the_router(layout, tmp_path, pool):
    import bitsandbytes.functional as bnb

    config = QWEN | {"moe_intermediate_size": 128, "head_dim": 32}
    model = saved(tmp_path, config=config, save_original_format=layout != "fused")
    packed = {}
    for name, weight in foreign.layer_matrices(model):
        codes, state = bnb.quantize_4bit(weight.contiguous(), quant_type="nf4")
        weight.copy_(bnb.dequantize_4bit(codes, state))
        packed |= {f"{name}.weight.{part}": t for part, t in state.as_dict(packed=True).items()}
        packed[f"{name}.weight"] = codes
    if layout == "stored":
        edit_tensors(tmp_path, lambda tensors: tensors | packed)
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        declare(tmp_path, settings.to_dict())
    assert_matches(model, tmp_path, pool, quantize="nf4")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_8_bits_while_loading_stay_close_and_are_smaller(kind, tmp_path):
    model = saved(tmp_path, "gpt_oss", OSS | {"hidden_size": 128, "intermediate_size": 128})
    engine = Offline(tmp_path, quantize=kind)
    errors = logprob_errors(model, PROMPT, answer(engine))
    assert 1e-4 < errors.median() < (0.1 if kind == "int8" else 0.6)
    assert engine.ready.weight_bytes < 0.45 * Offline(tmp_path).ready.weight_bytes


@pytest.mark.parametrize(
    ("missing", "words"),
    [
        (
            f"{EXPERT}.3.down_proj.scales",
            "lacks the tensor layers.0.mlp.experts.3.down_proj.scales",
        ),
        (f"{EXPERT}.0.", "lacks the tensor layers.0.mlp.experts.0.gate_proj"),
        (f"{EXPERT}.2.", "layers.0.mlp.experts.2.gate_proj"),
        (f"{EXPERT}.3.", "lacks the tensor layers.0.mlp.experts.3.gate_proj"),
        (f"{EXPERT}.0.up_proj", "layers.0.mlp.experts.0.up_proj"),
    ],
)
def test_a_missing_expert(missing, words, tmp_path):
    foreign.gptq(saved(tmp_path), tmp_path)
    edit_tensors(tmp_path, lambda ts: {n: t for n, t in ts.items() if not n.startswith(missing)})
    assert_refused(tmp_path, words)


def test_a_gate_and_an_up_in_different_act_orders(tmp_path):
    foreign.gptq(saved(tmp_path), tmp_path, size=32, order="own")
    assert_refused(tmp_path, "must be quantized alike")
