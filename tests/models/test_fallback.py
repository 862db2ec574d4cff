"""Models that run through transformers' own code."""

import pytest

from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.server import Server, run_cli
from tests.support.variants import LLAMA, PROMPTS

SIZES = LLAMA | {"head_dim": 8, "pad_token_id": 0}
OPT = {"hidden_size": 48, "ffn_dim": 88, "num_hidden_layers": 2, "num_attention_heads": 6}
MODELS = {  # config, and whether it batches
    "opt": (OPT | {"word_embed_proj_dim": 32}, True),
    "phi3": (SIZES | {"sliding_window": 21}, True),
    "cohere": (SIZES, True),  # scales its logits
    "mixtral": (SIZES | {"num_local_experts": 3}, True),
    "gemma2": (SIZES | {"sliding_window": 21}, False),  # caps its attention scores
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
