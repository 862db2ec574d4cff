"""What cannot be served stops start-up with one sentence."""

import psutil
import pytest
import torch

from tailrace.errors import StartupError
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import VARIANTS, edit_tensors, rope


def assert_refused(folder, words, **settings):
    with pytest.raises(StartupError) as raised:
        Offline(folder, **settings)
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("llama", {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type to 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ("llama", {"rope_scaling": {"factor": 2}}, "lacks rope_type"),
        ("llama", {"model_type": "ernie4_5", "rope_scaling": {"factor": 2}}, "lacks rope_type"),
        ("llama", rope("default", type="linear", factor=2), "but type to 'linear'"),
        ("llama", rope("yarn", factor=4, attention_factor=1, attn_factor=2), "attn_factor"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"num_hidden_layers": "two"}, "num_hidden_layers to 'two'"),
        ("llama", {"num_key_value_heads": 4}, "no multiple"),
        ("llama", {"num_hidden_layers": 3}, "layers.2.input_layernorm.weight"),
        ("llama", {"attention_bias": True}, "q_proj.bias"),
        ("llama", {"intermediate_size": 90}, "gate_proj.weight has shape [88, 48]"),
        ("llama-tied-pickled", {"vocab_size": 100}, "has shape [267, 48]"),
        ("llama", {"model_type": "nonsense"}, "knows 'nonsense'"),
        ("llama", {"model_type": "vit"}, "neither a causal language model"),
        ("llama", {"model_type": "ernie4_5", "num_hidden_layers": 3}, "lacks the tensor"),
        ("llama", {"model_type": "ernie4_5", "intermediate_size": 90}, "has shape"),
        ("llama", {"model_type": "gemma3_text", "use_bidirectional_attention": True}, "a causal"),
        ("qwen3", {"is_causal": False}, "is_causal to False"),
        ("qwen3", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "post_layernorm"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, variant, changes, words):
    VARIANTS[variant].save(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_model_len": 2000}, "reaches only 1024"),
        ({"max_model_len": 500, "kv_cache_tokens": 64}, "only 64 tokens"),
        ({"kv_cache_tokens": 2 * 10**9}, "lower --kv-cache-tokens"),
        ({"max_num_seqs": 2**21}, "lower --max-num-seqs or --max-model-len"),
        ({"attention": "flash-attn"}, "needs a GPU"),
    ],
)
def test_settings_that_do_not_fit(tiny_folder, settings, words):
    assert_refused(tiny_folder, words, **settings)


def test_t5_in_float16(tmp_path):
    VARIANTS["t5"].save(tmp_path)
    assert_refused(tmp_path, "overflows in float16", dtype="float16")


def test_a_model_too_large_for_memory(tiny_folder, monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    assert_refused(tiny_folder, "does not fit")


def test_damaged_weights(tiny_model, tmp_path):
    weights = tiny.save(tiny_model, tmp_path) / "model.safetensors"
    edit_tensors(tmp_path, lambda tensors: {name: t.to(torch.int8) for name, t in tensors.items()})
    assert_refused(tmp_path, "torch.int8")
    weights.write_bytes(weights.read_bytes()[:5000])
    assert_refused(tmp_path, "download it again")
    weights.unlink()
    assert_refused(tmp_path, "holds no weights")


def test_a_pickle_cannot_run_code(tiny_model, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tiny.save(tiny_model, tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "more than tensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [({"step": 3, "model": {}}, "lacks the tensor"), (torch.ones(3), "more than tensors")],
)
def test_a_pickle_that_is_no_state_dict(tiny_model, tmp_path, content, words):
    (tiny.save(tiny_model, tmp_path) / "model.safetensors").unlink()
    torch.save(content, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, words)
