"""The shipped Serve config, on two nodes that each have room for one replica."""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.cluster import Cluster
from tests.deploy.collector import Collector
from tests.deploy.features import with_images_and_adapter
from tests.support.server import Server, read_events, suspended, wait_until

SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
KEY, OTHER_KEY, SEATS = "key-of-the-door", "key-of-the-gate", 2
BODY = {"prompt": "Hello", "seed": 1, "max_tokens": 12, "ignore_eos": True}
STREAM = BODY | {"stream": True}
# The chance that one of two replicas gets none of these is about 1 in a million.
BODIES = [BODY | {"prompt": f"Prompt {number}"} for number in range(24)]


@pytest.fixture(scope="module")
def on_one_server(namespaces, ray_model):
    with Server(ray_model, "--lora-modules", f"tuned={ray_model}/tuned") as one:
        return [one.choice(**body)["text"] for body in BODIES], with_images_and_adapter(one.http)


@pytest.fixture(scope="module")
def expected(on_one_server):
    return on_one_server[0]


@pytest.fixture(scope="module")
def cluster(expected):
    with Cluster() as cluster:
        cluster.environment["VLLM_API_KEY"] = json.dumps([KEY, OTHER_KEY])
        # A replica that takes over 0.1 s to tell the router its load would count as full.
        cluster.environment["RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S"] = "60"
        del cluster.environment["OMP_NUM_THREADS"]
        cluster.add_node(cpus=3)
        cluster.add_node(cpus=3)
        yield cluster


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def http(cluster, ray_model, collector):
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy/ray-serve.yaml").read_text())
    (application,) = config["applications"]
    application["args"] |= {"model": str(ray_model), "device": "cpu", "max_num_seqs": SEATS}
    application["args"] |= {"max_waiting_requests": 1, "allowed_hosts": ["ours.example"]}
    application["args"] |= {"lora_modules": {"tuned": f"{ray_model}/tuned"}}
    replica, _ = application["deployments"]
    replica["autoscaling_config"] |= {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 0}
    replica["autoscaling_config"] |= {"target_ongoing_requests": 1, "look_back_period_s": 2}
    replica["autoscaling_config"] |= {"metrics_interval_s": 0.5}
    with cluster.head.entered(), collector.over_http(cluster.head.address) as endpoint:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        application["runtime_env"] = {"env_vars": variables}
        (cluster.scratch / "serve.yaml").write_text(yaml.dump(config))
        # As `serve deploy`, which needs Ray's dashboard, and that takes long to start.
        done = cluster.head.run(*SERVE, "run", "--non-blocking", cluster.scratch / "serve.yaml")
        assert done.returncode == 0, done.stdout + done.stderr
        options = {
            "timeout": 120,
            "trust_env": False,
            "headers": {"Authorization": f"Bearer {KEY}"},
        }
        with httpx.Client(base_url="http://127.0.0.1:8000", **options) as http:
            wait_until(lambda: answers(http), 500)
            yield http


def answers(http):
    try:
        return http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def by_replica(http, name):
    time.sleep(0.1)  # it is polled, each page keeps four processes busy, and it is a second old
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"tailrace:{name}"]
    return {sample.labels["replica"]: sample.value for sample in samples}


def streamed_text(http, body):
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done = read_events(reply)
    assert done == "[DONE]"
    return "".join(event["choices"][0]["text"] for event in events)


def in_progress(http):
    running, waiting = (by_replica(http, f"num_requests_{s}") for s in ("running", "waiting"))
    return sorted(count + waiting.get(replica, 0) for replica, count in running.items())


@contextlib.contextmanager
def held_streams(cluster, http, count):
    """Requests that stay open at no cost, because the workers that there are now stand still."""
    with suspended(*cluster.workers):
        with contextlib.ExitStack() as clients:
            for _ in range(count):
                clients.enter_context(http.stream("POST", "/v1/completions", json=STREAM))
            wait_until(lambda: sum(in_progress(http)) == count)
            yield
        wait_until(lambda: sum(in_progress(http)) < count)  # only a cancellation can end them


def test_load_adds_a_replica_and_leaving_cancels(cluster, http, expected):
    (worker,) = cluster.workers
    assert worker.environ()["OMP_NUM_THREADS"] == "1"  # the other CPU is the engine's
    with held_streams(cluster, http, SEATS):
        wait_until(lambda: in_progress(http) == [0, SEATS])
        assert [len(node.workers) for node in cluster.nodes] == [1, 1]
        assert http.get("/load").json() == {"server_load": SEATS}
        # Whichever replica their prefixes belong to, the full one passes them on.
        assert [streamed_text(http, body) for body in BODIES[:8]] == expected[:8]


def test_both_replicas_stream_what_one_server_does(http, expected):
    assert [streamed_text(http, body) for body in BODIES] == expected
    wait_until(lambda: all(by_replica(http, "generation_tokens_total").values()))


def test_images_and_adapters_pass_through(http, on_one_server):
    assert with_images_and_adapter(http) == on_one_server[1]


def test_a_full_queue_is_refused(cluster, http):
    with ThreadPoolExecutor(2) as pool:
        with held_streams(cluster, http, 2 * SEATS):
            asked = [pool.submit(http.post, "/v1/completions", json=BODIES[0]) for _ in range(2)]
            refusal = next(as_completed(asked)).result()
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert refusal.json()["error"]["type"] == "rate_limit_error"
        assert sorted(future.result().status_code for future in asked) == [200, 429]
    wait_until(lambda: not any(in_progress(http)))  # or later tests might find a replica full


def test_a_shared_prefix_finds_its_cache(http):
    for document in range(4):
        opening = f"Document {document}. " * 50
        for question in range(4):
            body = BODY | {"prompt": f"{opening}Question {question}", "max_tokens": 1}
            usage = http.post("/v1/completions", json=body).json()["usage"]
            assert (usage["prompt_tokens_details"]["cached_tokens"] > 512) == (question > 0)


def test_keys_origins_and_hosts(http):
    def cached(key):
        headers = {"Authorization": f"Bearer {key}", "X-Session-Id": "one replica"}
        reply = http.post("/v1/completions", json=BODY | {"prompt": "Mine. " * 9}, headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(KEY), cached(OTHER_KEY), cached(KEY)] == [0, 0, 48]
    for headers, status in (
        ({"Origin": "http://a.example"}, 403),
        ({"Host": "a.example"}, 403),
        ({"Host": "ours.example", "Origin": "https://ours.example"}, 200),
    ):
        assert http.post("/v1/completions", json=BODY, headers=headers).status_code == status


def test_a_stored_response_is_found_from_any_replica(http):
    def respond(headers=None, **body):
        reply = http.post("/v1/responses", json=body | {"max_output_tokens": 1}, headers=headers)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def cached(response):
        return response["usage"]["input_tokens_details"]["cached_tokens"]

    for document in range(4):
        last = respond(input=f"Chart {document}. " * 20)
        for turn in range(2):
            last = respond(input=f"Question {turn}", previous_response_id=last["id"])
            assert cached(last) > 128
    anywhere = [
        respond({"x-session-id": str(number)}, input="So", previous_response_id=last["id"])
        for number in range(24)
    ]
    assert [cached(response) for response in anywhere].count(0) == 1  # the other replica's first
    assert http.get(f"/v1/responses/{last['id']}").json() == last


def test_the_rest_of_the_api_passes_through(http, collector):
    trace_id = "ab" * 16
    headers = {"traceparent": f"00-{trace_id}-{'1' * 16}-01", "X-Request-Id": "mine"}
    reply = http.post("/generate", json={"inputs": "Hello"}, headers=headers)
    assert reply.json()["generated_text"]
    assert reply.headers.get_list("x-request-id") == ["mine"]
    wait_until(lambda: len(collector.trace(trace_id)) == 5)
    assert http.get("/v1/models", headers={"Authorization": "Bearer no"}).status_code == 401
    assert http.post("/v1/completions", content=b"{").status_code == 400
    assert http.post("/v1/completions", content=iter([b" " * 2**20] * 17)).status_code == 413
    assert "<html" in http.get("/").text


def test_a_replica_replaces_its_own_worker(cluster, http, expected):
    for node in cluster.nodes:
        node.workers[0].kill()
    assert streamed_text(http, BODIES[0]) == expected[0]
    wait_until(lambda: list(by_replica(http, "worker_restarts_total").values()) == [1, 1])


def test_a_lost_replica_ends_its_stream_with_an_error(cluster, http):
    wait_until(lambda: all(node.workers for node in cluster.nodes))
    workers = cluster.workers
    with suspended(*workers), http.stream("POST", "/v1/completions", json=STREAM) as reply:
        for worker in workers:
            worker.parent().parent().kill()  # the replica, above the fork server
        error, done = read_events(reply)
    assert "replica that had this request was lost" in error["error"]["message"]
    assert done == "[DONE]"
