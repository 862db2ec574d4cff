"""The routes, the Python class and batch files, on real processes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers.base.modules import Normalize

from tailrace import LLM
from tailrace.errors import RequestError
from tests.deploy.collector import Collector, attributes
from tests.reliability.test_recovery import FaultyServer
from tests.retrieval.checkpoints import TEXTS
from tests.retrieval.support import save_embedder
from tests.support.server import run_cli, suspended, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embedder")


@pytest.fixture(scope="module")
def reference(folder):
    return save_embedder(folder, "bert", after=[Normalize()])


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def server(folder, reference, collector, tmp_path_factory):
    with collector.over_http() as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        flags = "--served-model-name", "tiny", "--task", "embed"
        with FaultyServer(folder, tmp_path_factory.mktemp("faults"), *flags) as server:
            patch.undo()
            yield server


def embed(server, texts, **options):
    reply = server.openai.embeddings.create(model="tiny", input=texts, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


def test_the_openai_client(server, reference):
    vectors, ids = embed(server, TEXTS), reference.tokenizer(TEXTS)["input_ids"]
    assert_allclose(vectors, reference.encode(TEXTS), atol=1e-5)
    assert_array_equal(embed(server, TEXTS, encoding_format="float"), vectors)
    assert_array_equal(embed(server, ids), vectors)
    for one in (TEXTS[1], ids[1]):
        assert_array_equal(embed(server, one, dimensions=48), vectors[1:2])
    usage = server.openai.embeddings.create(model="tiny", input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    with pytest.raises(openai.NotFoundError):
        server.openai.embeddings.create(model="other", input="a")


def test_scores_and_ranks(server, reference):
    wanted = reference.similarity(reference.encode("query"), reference.encode(TEXTS))[0]
    for path, names in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "documents"))):
        data = server.http.post(path, json={names[0]: "query", names[1]: TEXTS}).json()["data"]
        assert_allclose(scores := [each["score"] for each in data], wanted, atol=1e-5)
    best = [
        {"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}}
        for at in wanted.argsort(descending=True)[:3].tolist()
    ]
    body = {"query": "query", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert server.http.post(path, json=body).json()["results"] == best


def test_the_same_bits_in_a_crowd_and_after_a_kill(server):
    alone = np.concatenate([embed(server, [text]) for text in TEXTS])
    orders = [np.random.default_rng(seed).integers(len(TEXTS), size=60) for seed in range(6)]
    for killed in (False, True):
        if killed:
            server.arm(phase="prefill", crowd=4, signal=signal.SIGKILL)
        with ThreadPoolExecutor(6) as threads:
            crowd = threads.map(lambda order: embed(server, [TEXTS[at] for at in order]), orders)
            for order, vectors in zip(orders, crowd, strict=True):
                assert_array_equal(vectors, alone[order])
        assert server.log.count("Restarting the workers") == killed


def test_a_client_that_leaves_frees_the_queue(server):
    with suspended(*server.workers):
        with server.send("/v1/embeddings", input=TEXTS * 50):
            wait_until(lambda: server.metric("num_requests_waiting"))
        wait_until(lambda: server.metric("num_requests_waiting") == 0)
        assert server.http.get("/load").json() == {"server_load": 0}
    assert len(embed(server, TEXTS)) == len(TEXTS)


def test_a_request_is_logged_and_traced(server, collector):
    trace = os.urandom(16).hex()
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    server.http.post("/v1/embeddings", json={"input": "abc"}, headers=headers)
    named = wait_until(lambda: [s for s in collector.trace(trace) if s.name == "embeddings tiny"])
    assert attributes(named[0])["gen_ai.usage.input_tokens"] == 5
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if trace in line])
    assert "prompt_tokens=5" in line


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {}, "input: Field required"),
        ("/v1/embeddings", {"input": []}, "input[0] is empty"),
        ("/v1/embeddings", {"input": [[5], []]}, "input[1] is empty"),
        ("/v1/embeddings", {"input": ["a", 5]}, "must be a string, a list"),
        ("/v1/embeddings", {"input": [5, 9999]}, "token id 9999"),
        ("/v1/embeddings", {"input": ["a", "b" * 159]}, "160 tokens, but input[1] comes to 161"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2,048 texts"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions must be 48"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type is not supported"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "x"}, "no prompt named 'x'"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "2 special tokens"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 161}, "is 161"),
        ("/rerank", {"query": "a", "documents": []}, "at least one"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "one for each of the 3"),
        ("/v1/completions", {"prompt": "a"}, "is an embedding model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "writes no"),
        ("/v1/responses", {"input": "a"}, "writes no text"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
            "no text",
        ),
        ("/generate", {"inputs": "a"}, "use /v1/embeddings"),
    ],
)
def test_bad_requests(server, path, body, message):
    reply = server.http.post(path, json=body | {"model": "tiny"})
    assert reply.status_code == (422 if path == "/generate" else 400)
    assert message in reply.text


def test_a_model_that_generates_gives_no_vectors(tiny_server):
    body = {"input": "a", "query": "a", "queries": "a", "documents": ["b"]}
    for path in ("/v1/embeddings", "/rerank", "/score"):
        reply = tiny_server.http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_model")


def test_the_python_class(folder, server):
    with LLM(folder, device="cpu") as llm:
        assert_array_equal(llm.embed(TEXTS * 300), np.tile(embed(server, TEXTS), (300, 1)))
        assert llm.embed("one").shape == (1, 48)
        assert (llm.embed([]).shape, llm.score("one", [])) == ((0, 48), [])
        assert llm.score(TEXTS, TEXTS) == pytest.approx([1] * len(TEXTS))
        with pytest.raises(RequestError, match="no option 'temperature'"):
            llm.embed("one", temperature=0)
        with pytest.raises(RequestError, match="writes no text"):
            llm.generate("one")


def test_batch_lines(folder, server, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v2/rerank": {"query": "a", "documents": TEXTS},
        "/score": {"text_1": "a", "text_2": TEXTS},
    }
    wrapped = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    lines = *bodies.values(), *wrapped, {"prompt": "a"}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run_cli("generate", folder, "--device", "cpu", "--input", tmp_path / "in.jsonl")
    *answers, failed = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 1
    assert "writes no text" in failed["error"]["message"]
    answers[3:] = [answer["response"]["body"] for answer in answers[3:]]
    for answer, (path, body) in zip(answers, [*bodies.items()] * 2, strict=True):
        wanted, key = (
            server.http.post(path, json=body).json(),
            "results" if "rank" in path else "data",
        )
        assert (answer[key], answer["usage"]) == (wanted[key], wanted["usage"])
