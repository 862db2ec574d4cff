"""Spans over real OTLP, and the line that each request leaves in the log."""

import json
import os
import re
import secrets
import subprocess
import sys

import pytest

from tailrace.api.http.tracing import open_tracing
from tests.deploy.collector import Collector, attributes
from tests.support.server import Server, read_events, run_cli, suspended, wait_until

KEY, PROMPT, CALLER = "key-of-the-door", "Confidential words", "00f067aa0ba902b7"
BODY = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, "temperature": 0.5}
PHASES = ["queue", "prefill", "decode"]


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def server(tiny_folder, collector):
    flags = "--served-model-name", "tiny", "--log-format", "json", "--api-key", KEY
    flags += "--chat-template", "{{ messages[0].content }}", "--max-num-seqs", 1
    with collector.over_http() as endpoint:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with Server(tiny_folder, *flags, env=os.environ | variables) as server:
            server.http.headers["Authorization"] = f"Bearer {KEY}"
            yield server


def new_trace(sampled="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{sampled}", "X-Request-Id": trace_id}


def spans_of(collector, trace_id, count):
    wait_until(lambda: len(collector.trace(trace_id)) >= count)
    spans = collector.trace(trace_id)
    assert len(spans) == count
    return {span.name: span for span in spans}


def line_of(server, request_id):
    def find():
        entries = map(json.loads, server.log.rpartition("\n")[0].splitlines())
        return [entry for entry in entries if entry.get("request_id") == request_id]

    (entry,) = wait_until(find)
    return entry


@pytest.mark.parametrize(
    ("path", "body", "operation"),
    [
        ("/v1/completions", BODY | {"stream": True}, "text_completion"),
        (
            "/v1/chat/completions",
            BODY | {"messages": [{"role": "user", "content": PROMPT}]},
            "chat",
        ),
        ("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 40}}, "text_completion"),
    ],
)
def test_a_request_joins_its_callers_trace(server, collector, path, body, operation):
    trace_id, headers = new_trace()
    reply = server.http.post(f"{path}?key={KEY}", json=body, headers=headers)
    assert (reply.status_code, reply.headers["x-request-id"]) == (200, trace_id)
    spans = spans_of(collector, trace_id, 5)
    request, whole = spans[f"POST {path}"], spans[f"{operation} tiny"]
    assert (request.parent_span_id.hex(), whole.parent_span_id) == (CALLER, request.span_id)
    assert attributes(request)["tailrace.request_id"] == trace_id
    moment = whole.start_time_unix_nano
    for phase in map(spans.get, PHASES):
        assert phase.parent_span_id == whole.span_id
        assert moment == phase.start_time_unix_nano < phase.end_time_unix_nano
        moment = phase.end_time_unix_nano
    assert request.start_time_unix_nano < whole.start_time_unix_nano
    assert moment == whole.end_time_unix_nano

    said, line = attributes(whole), line_of(server, trace_id)
    assert said["gen_ai.request.model"] == "tiny"
    assert said["gen_ai.response.finish_reasons"] == ["length"]
    assert said["gen_ai.usage.input_tokens"] == line["prompt_tokens"] >= len(PROMPT)
    assert said["gen_ai.usage.output_tokens"] == line["completion_tokens"] == 40
    assert (line["path"], line["status"], line["outcome"]) == (path, 200, "finished")
    assert line["trace_id"] == trace_id
    assert attributes(collector.batches[0].resource)["service.name"] == "tailrace"
    for secret in (KEY, "Confidential"):
        assert secret not in server.log + str(collector.batches)


def test_requests_that_are_abandoned(server, collector):
    (running, first), (queued, second) = new_trace(), new_trace()
    body, workers = BODY | {"stream": True}, server.workers
    with suspended(*workers):
        with server.http.stream("POST", "/v1/completions", json=body, headers=first):
            server.advance(workers, tokens=2)
            with server.http.stream("POST", "/v1/completions", json=body, headers=second):
                pass
            assert line_of(server, queued)["completion_tokens"] == 0
        assert line_of(server, running)["completion_tokens"] >= 2
    for trace_id, phases in ((running, PHASES), (queued, ["queue"])):
        spans = spans_of(collector, trace_id, 2 + len(phases))
        assert spans.keys() > set(phases)
        assert attributes(spans["text_completion tiny"])["tailrace.outcome"] == "cancelled"
        assert line_of(server, trace_id)["outcome"] == "cancelled"


def test_probes_and_unsampled_requests_leave_no_span(server, collector):
    (unsampled, first), (probe, second), (refused, last) = new_trace("00"), new_trace(), new_trace()
    server.http.post("/v1/completions", json=BODY, headers=first)
    server.http.get("/health", headers=second)
    server.http.post("/v1/completions", json=BODY, headers=last | {"Authorization": "Bearer no"})
    assert spans_of(collector, refused, 1).keys() == {"POST /v1/completions"}
    assert line_of(server, refused)["status"] == 401
    assert "trace_id" not in line_of(server, unsampled)
    assert not collector.trace(unsampled) + collector.trace(probe)
    assert probe not in server.log


def test_odd_headers_do_no_harm(server):
    odd = {b"traceparent": b"\xff-junk", b"User-Agent": b"\xfe", b"X-Request-Id": b'"}\xff'}
    reply = server.http.post("/v1/completions?%ff", json=BODY, headers=odd)
    assert line_of(server, reply.headers["x-request-id"])["status"] == 200


def test_a_clients_text_cannot_forge_a_log_line(tiny_server):
    reply = tiny_server.http.get("/a%0Ab%20status=200%1B", headers={"X-Request-Id": "x status=200"})
    request_id = reply.headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", request_id)
    line = wait_until(lambda: re.search(f"request_id={request_id} (.*) seconds=", tiny_server.log))
    assert line[1] == "method=GET path=/a%0Ab%20status%3D200%1B status=404"


def test_a_mistake_is_json_too():
    done = run_cli("serve", "--log-format", "json")
    assert done.returncode == 1
    assert "Name a model" in json.loads(done.stderr)["message"]


def test_grpc_and_the_last_spans_before_an_exit(tiny_folder):
    collector, (trace_id, headers) = Collector(), new_trace()
    cut_short, cut = new_trace()
    with collector.over_grpc() as endpoint:
        variables = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
            "OTEL_SERVICE_NAME": "renamed",
        }
        with Server(tiny_folder, "--drain-timeout", 0, env=os.environ | variables) as server:
            server.http.post("/v1/completions", json=BODY, headers=headers)
            server.workers[0].suspend()
            body = BODY | {"stream": True}
            with server.http.stream("POST", "/v1/completions", json=body, headers=cut) as reply:
                server.process.terminate()
                assert "error" in next(read_events(reply))
            assert server.process.wait(60) == 0
    assert len(collector.trace(trace_id)) == 5
    (failed,) = (span for span in collector.trace(cut_short) if "error.type" in attributes(span))
    assert failed.name.startswith("text_completion")
    assert attributes(failed)["error.type"] == "EngineError"
    assert failed.status.code == failed.status.STATUS_CODE_ERROR
    assert attributes(collector.batches[0].resource)["service.name"] == "renamed"


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "true", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "zipkin", "set OTEL_TRACES_EXPORTER=otlp"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "variable is wrong"),
    ],
)
def test_variables_that_turn_it_off(name, value, warning, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setenv(name, value)
    with open_tracing() as tracer:
        assert tracer is None
    assert warning in caplog.text if warning else not caplog.text


def test_the_extras_are_imported_only_on_demand():
    script = """
import os, sys
import tailrace.api.http.server, tailrace.generation.launch, tailrace.main
from tailrace.api.http.tracing import open_tracing
with open_tracing():
    assert not {"opentelemetry.sdk", "opentelemetry.instrumentation", "ray"} & {*sys.modules}
sys.modules["opentelemetry.sdk"] = sys.modules["ray"] = None  # as if they were not installed
os.environ["OTEL_TRACES_EXPORTER"] = "otlp"
with open_tracing():
    tailrace.main.main()
"""
    command = [sys.executable, "-c", script, "generate", "model", "Hello", "--executor", "ray"]
    done = subprocess.run(command, capture_output=True, text=True)
    warning, error = done.stderr.splitlines()
    assert "tracing extra" in warning
    assert "ray extra" in error
