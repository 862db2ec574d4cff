"""The parts of the Ray support that need no cluster."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.engine.executors.ray.gate import SECRET_BYTES, admit, listen
from tailrace.engine.executors.ray.host import Place
from tailrace.engine.executors.ray.ranks import visible_gpus
from tailrace.errors import StartupError
from tailrace.ray_serve import build
from tailrace.ray_serve.affinity import affinity_key


def test_the_gate_admits_only_the_secret_and_only_once():
    listener, secret = listen("127.0.0.1"), b"s" * SECRET_BYTES
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as pool:
        admitted = pool.submit(admit, listener, secret)
        for wrong in (b"", secret[:-1], b"x" * SECRET_BYTES):
            with socket.create_connection(address) as stranger:
                stranger.sendall(wrong)
                stranger.shutdown(socket.SHUT_WR)
                assert stranger.recv(1) == b""
        with socket.create_connection(address) as front:
            front.sendall(secret + b"plan")
            with admitted.result() as channel:
                assert channel.recv(4) == b"plan"
    assert listener.fileno() == -1


def test_each_rank_picks_the_gpu_that_ray_gave_it():
    given = [("a", "3"), ("b", "0"), ("b", "5"), ("b", "6"), ("c", "1"), ("c", "0")]
    places = [Place(node, "", 0, gpu, "") for node, gpu in given]
    for rank, listed in enumerate(visible_gpus(places)):
        visible, (node, own) = listed.split(","), given[rank]
        assert visible[rank % len(visible)] == own
        assert set(visible) == {gpu for other, gpu in given if other == node}


def key(**body):
    return affinity_key(json.dumps(body).encode(), 16)


def test_requests_that_start_alike_share_a_key():
    opening = "Sixteen letters."
    assert key(prompt=opening + "a") == key(inputs=opening + "b") == key(prompt=[opening, "c"])
    assert key(prompt=opening) not in ("", key(prompt="Other"), key(prompt=opening, cache_salt="x"))
    assert key(prompt=[1, 2, 3, 4, 5]) == key(prompt=[[1, 2, 3, 4, 6]]) != key(prompt=[1, 2, 3, 5])
    first = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    later = [*first, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "So"}]
    assert key(messages=first) == key(messages=later) != ""


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[",
        b"[1]",
        b'{"prompt": 1}',
        b'{"prompt": [{}]}',
        b'{"messages": [1, {"content": [2]}]}',
    ],
)
def test_a_bad_body_has_no_key(body):
    assert affinity_key(body, 16) == ""


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "Name a model"),
        ({"model": "m"}, "set device to cuda or cpu"),
        ({"model": "m", "api_key": "k"}, "TAILRACE_API_KEY"),
        ({"model": "m", "port": 1}, "http_options"),
        ({"model": "m", "max_seqs": 1}, "no option max_seqs"),
        ({"model": "m", "routing_prefix": -1}, "at least 0"),
    ],
)
def test_mistakes_in_a_serve_config(args, words):
    with pytest.raises(StartupError, match=words):
        build(args)
