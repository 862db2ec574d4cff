"""The routes beside generation."""

import json
import re
from importlib.metadata import version

import pytest
import transformers

from tests.support.server import SMOLLM, run_cli, wait_until


def test_models(smollm):
    (model,) = smollm.openai.models.list().data
    assert (model.id, model.root, model.max_model_len) == (SMOLLM, SMOLLM, 8192)
    assert smollm.openai.models.retrieve(SMOLLM) == model


def test_token_routes_agree_with_transformers(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = "<|im_start|>Naïve 🐟  text 123\n" * 100
    reply = smollm.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == tokenizer.encode(text)
    assert reply["token_strs"] == tokenizer.tokenize(text)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    back = smollm.http.post("/detokenize", json={"tokens": reply["tokens"]})
    assert back.json() == {"prompt": text}
    assert smollm.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400
    assert smollm.http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token


def test_health(tiny_server):
    assert [tiny_server.http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
    assert {tiny_server.http.request(way, "/ping").status_code for way in ("GET", "POST")} == {200}
    assert tiny_server.http.get("/version").json() == {"version": version("tailrace")}


def test_the_openapi_document_is_complete(tiny_server):
    response = tiny_server.http.get("/openapi.json")
    document = response.json()
    body = document["paths"]["/v1/completions"]["post"]["requestBody"]
    assert "temperature" in body["content"]["application/json"]["schema"]["properties"]
    referenced = set(re.findall(r'"#/components/schemas/([^"]+)"', response.text))
    assert referenced
    assert referenced <= set(document["components"]["schemas"])


def test_metrics_count_what_happened(tiny_server):
    wanted = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "num_preemptions_total": 0,
    }
    before = {name: tiny_server.metric(name) for name in wanted}
    tiny_server.complete(prompt=[9] * 40, n=2, max_tokens=5, ignore_eos=True, cache_salt="metrics")
    assert {name: tiny_server.metric(name) - before[name] for name in wanted} == wanted


def test_the_phases_add_up(tiny_server):
    names = "request_queue_time", "request_prefill_time", "request_decode_time"
    names += "request_time_per_output_token", "e2e_request_latency"
    before = [tiny_server.metric(f"{name}_seconds_sum") for name in names]
    tiny_server.complete(prompt="x", max_tokens=9, ignore_eos=True)
    *phases, per_token, whole = (
        tiny_server.metric(f"{name}_seconds_sum") - old
        for name, old in zip(names, before, strict=True)
    )
    assert min(phases) > 0
    assert (sum(phases), phases[-1]) == pytest.approx((whole, 8 * per_token))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(smollm, stream):
    body = {"prompt": "x", "n": 3, "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    finished = smollm.metric("request_success_total")
    with smollm.send("/v1/completions", **body):
        wait_until(lambda: smollm.metric("num_requests_running") == 3)
        assert smollm.metric("kv_cache_usage_perc") > 0
        assert smollm.http.get("/load").json() == {"server_load": 1}
    wait_until(lambda: smollm.metric("num_requests_running") == 0)
    assert smollm.metric("kv_cache_usage_perc") == smollm.metric("num_requests_waiting") == 0
    assert smollm.metric("request_success_total") == finished
    assert smollm.http.get("/load").json() == {"server_load": 0}
    assert "Traceback" not in smollm.log


def test_bench_counts_the_tokens_that_the_server_made(smollm):
    before = smollm.metric("generation_tokens_total")
    done = run_cli("bench", smollm.url, "--workload", "cpu-single", "--json")
    (result,) = json.loads(done.stdout)
    assert (result["requests"], result["output_tokens"]) == (2, 192)
    assert smollm.metric("generation_tokens_total") - before == 192 + 8  # and the warm-up
    assert result["output_tokens_per_s"] == pytest.approx(192 / result["seconds"], rel=0.01)
    assert "cpu-single: 2/2" in done.stderr
