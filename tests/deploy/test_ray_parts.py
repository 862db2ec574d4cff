"""The parts of the Ray support that need no cluster."""

import socket
from concurrent.futures import ThreadPoolExecutor

from tailrace.engine.executors.ray.gate import SECRET_BYTES, admit, listen
from tailrace.engine.executors.ray.host import Place
from tailrace.engine.executors.ray.ranks import visible_gpus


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
    for rank, (listed, (node, own)) in enumerate(zip(visible_gpus(places), given, strict=True)):
        visible = listed.split(",")
        assert visible[rank % len(visible)] == own
        assert set(visible) == {gpu for other, gpu in given if other == node}
