"""Published checkpoints over HTTP, on one rank and on two."""

import psutil
import pytest
import torch
import transformers

from tailrace.config import EngineSettings
from tailrace.loading.hub import fetch_model
from tests.support.offline import Offline, reference_logprobs
from tests.support.server import SMOLLM, Server

PROMPTS = [
    "translate English to German: The house by the river is wonderful.",
    "summarize: "
    + "The council met on Monday and voted to repair the old mill before winter. " * 12,
]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("EleutherAI/pythia-70m", 1), ("google-t5/t5-small", 1), ("google/flan-t5-small", 2)],
)
def test_output_matches_transformers(name, ranks):
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(name), "t5" in name
    loader = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)
    body = {"temperature": 0, "max_tokens": 16, "logprobs": 1, "return_token_ids": True}
    with Server(name, "--dtype", "float32", "--tensor-parallel-size", ranks) as server:
        reply = server.complete(prompt=PROMPTS, **body)
        *chunks, _ = server.stream(prompt=PROMPTS[0], **body)
        scoring = server.http.post("/v1/completions", json={"prompt": "a", "echo": True, **body})
        listening = [
            connection.laddr.ip
            for worker in server.workers
            for connection in worker.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
    assert scoring.status_code == (400 if pairs else 200)
    assert set(listening) == ({"127.0.0.1"} if ranks > 1 else set())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply["choices"][0]["text"]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, tokenizer(PROMPTS).input_ids))

    for prompt, choice in zip(PROMPTS, reply["choices"], strict=True):
        ids, tokens = tokenizer(prompt).input_ids, choice["token_ids"]
        wanted = reference_logprobs(model, ids, tokens)[-len(tokens) :].max(1)
        assert tokens == wanted.indices.tolist()
        eos = tokenizer.eos_token_id
        assert len(tokens) == (tokens.index(eos) + 1 if eos in tokens else 16)
        assert choice["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        chosen = choice["logprobs"]["token_logprobs"]
        assert chosen == pytest.approx(wanted.values.tolist(), abs=1e-3)


def test_granite_with_experts_gives_the_greedy_text_of_transformers():
    """One pass over our text shows what transformers would have picked at each step."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The sky is blue because").input_ids
    [output] = Offline(fetch_model(name, EngineSettings()), max_model_len=64).run([prompt], 16)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    wanted = reference_logprobs(model, prompt, output.tokens)[-16:].max(1)
    assert output.tokens == wanted.indices.tolist()
    chosen = [entry.chosen for entry in output.logprobs]
    assert chosen == pytest.approx(wanted.values.tolist(), abs=1e-3)


def weight_bytes(engine):
    return engine.ready.weight_bytes


def test_two_ranks_hold_about_half_each(pool):
    folder = fetch_model(SMOLLM, EngineSettings())
    (whole,) = pool.run(1, weight_bytes, folder)
    assert whole == pytest.approx(134.5e6 * 2, rel=0.01)
    assert max(pool.run(2, weight_bytes, folder)) <= 0.6 * whole
