"""Limits hold when they are multiplied, and what a request took is given back."""

import contextlib
import json
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.server import Server, read_events, suspended

LONG_TOKEN = "<" + "x" * 510 + ">"
MEGABYTE = LONG_TOKEN * 2000
# SIGUSR1 swaps the usual patience with stalled clients for a short one, or back.
IMPATIENT = """
import itertools, signal, tailrace.main
from tailrace.api.http import connection, upload

def swap(*_, limits=itertools.cycle([1, upload.STALL_SECONDS])):
    connection.STALL_SECONDS = upload.STALL_SECONDS = next(limits)

signal.signal(signal.SIGUSR1, swap)
tailrace.main.main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.tiny_llama(max_position_embeddings=2048)
    folder = tiny.save(model, tmp_path_factory.mktemp("limits"))
    tiny.save_tokenizer(folder, [LONG_TOKEN])
    with Server(folder, command=[sys.executable, "-c", IMPATIENT]) as server:
        yield server
        assert "Traceback" not in server.log


@contextlib.contextmanager
def growth_under(server, peak, kept=None):
    """In megabytes, of the front process."""
    process = Path(f"/proc/{server.process.pid}")

    def read(name):
        return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1]) / 1024

    (process / "clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    yield
    assert read("VmHWM") - before < peak
    assert read("VmRSS") - before < (kept or peak)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def test_huge_stop_strings_for_many_choices(server):
    stops = ["a" * 250_000 + str(number) for number in range(63)] + ["ab"]
    body = {"prompt": "x", "n": 1024, "max_tokens": 2, "seed": 1}
    body["logit_bias"] = {ord("a"): 100, ord("b"): 100}
    with growth_under(server, 300):
        choices = server.complete(**body, stop=stops)["choices"]
    plain = [choice["text"] for choice in server.complete(**body)["choices"]]
    assert {"aa", "ab"} <= set(plain)
    assert [choice["text"] for choice in choices] == [text.replace("ab", "") for text in plain]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_for_many_choices(server, stream):
    body = {"prompt": MEGABYTE, "echo": True, "n": 512, "max_tokens": 0, "stream": stream}
    with (
        growth_under(server, 200),
        server.http.stream("POST", "/v1/completions", json=body) as reply,
    ):
        assert reply.status_code == 200, reply.read()
        assert sum(part.count(b">") for part in reply.iter_raw()) == 2000 * 512


def test_a_reply_in_parts_is_whole(server):
    choices = server.complete(prompt=MEGABYTE, echo=True, n=100, max_tokens=0)["choices"]
    assert [(c["index"], c["text"] == MEGABYTE) for c in choices] == [(i, True) for i in range(100)]


def test_logprobs_rendered_on_a_thread_are_the_same(server):
    body = {"prompt": [*range(250)] * 4, "echo": True, "logprobs": 20, "max_tokens": 20, "seed": 1}
    whole = server.choice(**body)["logprobs"]
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        *events, _ = read_events(reply)
    parts = [event["choices"][0]["logprobs"] for event in events]
    assert {name: [item for part in parts for item in part[name]] for name in whole} == whole
    assert len(whole["top_logprobs"]) > 1000


def test_huge_headers_and_trailers_are_refused(server):
    assert server.http.get("/v1/models", headers={"Cookie": "x" * 60_000}).status_code == 200
    with growth_under(server, 10):
        for size in (66_000, 20 * 2**20):
            with connect(server) as client:
                client.sendall(b"GET /v1/models HTTP/1.1\r\nCookie: %b\r\n\r\n" % (b"x" * size))
                head, body = client.makefile("rb").read().split(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 431")
            assert "64 KiB" in json.loads(body)["error"]["message"]
        chunked = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: "
        with connect(server) as client, pytest.raises(ConnectionError):
            client.sendall(chunked + b"x" * 40 * 2**20)


def test_stalled_clients_hold_little_and_not_for_long(server):
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 16000000\r\n\r\n"
    with growth_under(server, 100), contextlib.ExitStack() as stack:
        uploads = []
        for _ in range(20):
            uploads.append(stack.enter_context(connect(server)))
            uploads[-1].sendall(head + b" " * 15_000_000)
        bodiless = stack.enter_context(connect(server))
        assert server.choice(prompt="x", max_tokens=1)["finish_reason"]
        with suspended(server.front):  # so that it finds these bytes within the short limit
            server.process.send_signal(signal.SIGUSR1)
            stack.callback(server.process.send_signal, signal.SIGUSR1)
            silent, unfinished = (stack.enter_context(connect(server)) for _ in range(2))
            unfinished.sendall(head[:-2])
            bodiless.sendall(head)
        for client in uploads:
            client.sendall(b" ")
        for client in (bodiless, *uploads):
            assert client.recv(12) == b"HTTP/1.1 408"
        assert silent.recv(1) == unfinished.recv(1) == b""


@pytest.mark.parametrize(
    "fields",
    [{"temperature": -1}, {"use_beam_search": True}, {"max_tokens": 10**6}, {"model": "other"}],
    ids=["schema", "validator", "prompt", "model"],
)
def test_refused_bodies_leave_nothing_behind(server, fields):
    content = json.dumps({"prompt": "a" * 4_000_000} | fields).encode()
    with growth_under(server, 150, kept=70):
        for _ in range(20):
            assert server.http.post("/v1/completions", content=content).is_client_error
