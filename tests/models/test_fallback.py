"""Models that run through transformers' own code."""

import pytest
import transformers

from tests.models.test_refusals import assert_refused
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors, reference_logprobs
from tests.support.server import Server, run_cli
from tests.support.variants import LLAMA, PROMPTS

SIZES = LLAMA | {"head_dim": 8, "pad_token_id": 0}
OPT = {"hidden_size": 48, "ffn_dim": 88, "num_hidden_layers": 2, "num_attention_heads": 6}
GEMMA4 = SIZES | {"sliding_window": 21, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MODELS = {  # config, and whether it batches
    "opt": (OPT | {"word_embed_proj_dim": 32}, True),
    "starcoder2": (SIZES | {"sliding_window": 21}, True),
    "cohere": (SIZES, True),  # scales its logits
    "olmoe": (SIZES | {"num_experts": 3, "num_experts_per_tok": 2}, True),
    "vaultgemma": (SIZES | {"sliding_window": 21}, False),  # caps its attention scores
    "gemma4_unified_text": (GEMMA4, False),  # its layers differ in their heads
    "gptj": ({"n_embd": 48, "n_head": 6, "n_layer": 2, "rotary_dim": 4}, False),
    "mamba": ({"hidden_size": 48, "num_hidden_layers": 2, "state_size": 4}, False),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_logprobs_match_transformers(model_type, tmp_path, caplog):
    config, batches = MODELS[model_type]
    model = tiny.random_model(model_type, **config)
    engine = Offline(tiny.save(model, tmp_path), max_num_batched_tokens=48)
    assert "runs through transformers" in caplog.text
    assert ("without batching" not in caplog.text) == batches
    prompts = [prompt[:70] for prompt in PROMPTS]
    for score in (True, False):
        for prompt, output in zip(prompts, engine.run(prompts, 6, score), strict=True):
            assert logprob_errors(model, prompt, output).max() < 1e-3


def test_longrope_changes_its_frequencies_in_the_middle_of_an_answer(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
    lengths = {"original_max_position_embeddings": 39, "rope_parameters": rope}
    model, prompt = tiny.random_model("phi3", **SIZES | lengths), PROMPTS[2]
    [output] = Offline(tiny.save(model, tmp_path)).run([prompt], 6)
    assert len(prompt) < 39 < len(prompt) + len(output.logprobs) - 1
    for count, entry in enumerate(output.logprobs, 1):
        wanted = reference_logprobs(model, prompt, output.tokens[:count])[-1]
        assert abs(entry.chosen - wanted[output.tokens[count - 1]]) < 1e-3


def test_bert_is_served_only_as_a_decoder(tmp_path):
    model = tiny.random_model("bert", **LLAMA, is_decoder=True)
    [output] = Offline(tiny.save(model, tmp_path)).run([PROMPTS[2]], 3, score=True)
    assert logprob_errors(model, PROMPTS[2], output).max() < 1e-3
    tiny.edit_json(tmp_path / "config.json", ["is_decoder"])
    assert_refused(tmp_path, "neither a causal language model", runner="generate")


def test_a_model_whose_code_fails_is_refused(tmp_path, monkeypatch):
    tiny.save(tiny.random_model("cohere", **SIZES), tmp_path)
    monkeypatch.setattr(transformers.CohereModel, "forward", lambda self, **_: self.seen_tokens)
    assert_refused(tmp_path, "cannot run this model: 'CohereModel' object has no attribute")


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OddConfig(LlamaConfig):
    model_type = "odd"

class OddModel(LlamaForCausalLM):
    config_class = OddConfig
"""


def test_remote_code_runs_only_when_trusted(tiny_model, tiny_server, tmp_path, monkeypatch):
    folder, marker = tiny.save(tiny_model, tmp_path / "odd"), tmp_path / "ran"
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "odd.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "odd.OddConfig", "AutoModelForCausalLM": "odd.OddModel"}
    tiny.edit_json(folder / "config.json", model_type="odd", auto_map=classes)

    refused = run_cli("serve", folder, "--port", 0, "--device", "cpu")
    assert refused.returncode == 1
    assert "--trust-remote-code" in refused.stderr
    assert not marker.exists()

    body = {"prompt": "Hello", "seed": 3, "top_p": 0.9, "ignore_eos": True}
    with Server(folder, "--trust-remote-code") as server:
        *chunks, _ = server.stream(**body)
    assert (
        "".join(chunk["choices"][0]["text"] for chunk in chunks)
        == tiny_server.choice(**body)["text"]
    )
    assert marker.exists()
