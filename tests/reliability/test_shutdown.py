"""How the server ends."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.reliability.test_recovery import with_faults
from tests.support.server import TAILRACE, Server, fork_server_of, is_gone, wait_until

BODY = {"prompt": "x", "max_tokens": 20, "ignore_eos": True}


def hold_a_stream(server, pool):
    """Open a stream that cannot finish, because its worker is frozen."""
    (worker,) = server.workers
    worker.suspend()
    stream = pool.submit(server.stream, **BODY)
    wait_until(lambda: server.metric("num_requests_running") == 1)
    return worker, stream


def test_sigterm_stops_admission_and_finishes_open_streams(tiny_folder):
    with Server(tiny_folder) as server, ThreadPoolExecutor(1) as pool:
        worker, stream = hold_a_stream(server, pool)
        server.process.terminate()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/completions", json=BODY).status_code == 503
        worker.resume()
        assert stream.result()[-2]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert is_gone(worker)


@pytest.mark.parametrize(("sent", "drain"), [(signal.SIGTERM, 0.2), (signal.SIGINT, 3600)])
def test_streams_that_are_cut_short_are_told(tiny_folder, sent, drain):
    with Server(tiny_folder, "--drain-timeout", drain) as server, ThreadPoolExecutor(1) as pool:
        worker, stream = hold_a_stream(server, pool)
        server.process.send_signal(sent)
        assert "shutting down" in stream.result(60)[-2]["error"]["message"]
        assert server.process.wait(60) == 0
        assert is_gone(worker)
        assert "Traceback" not in server.log


def test_even_a_frozen_worker_dies_with_the_front_process(tiny_folder):
    with Server(tiny_folder, "--tensor-parallel-size", 2) as server:
        workers = server.workers
        fork_server = workers[0].parent()
        workers[0].suspend()
        fork_server.suspend()
        server.process.kill()
        assert wait_until(lambda: all(map(is_gone, [*workers, fork_server])))


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_during_start_up_is_quiet(tiny_folder, tmp_path, sent, status):
    command = [*TAILRACE, "serve", tiny_folder, "--port", "0", "--device", "cpu"]
    (tmp_path / "held").touch()  # so that start-up lasts
    with psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, env=with_faults(tmp_path)
    ) as front:
        forker = fork_server_of(front)
        wait_until(lambda: any("libtorch" in mapping.path for mapping in forker.memory_maps()))
        forker.suspend()
        front.send_signal(sent)
        assert "Traceback" not in front.communicate(timeout=60)[1]
    assert front.returncode == status
    assert is_gone(forker)


SIGNAL_IN_A_FINALIZER = """
import signal, sys, weakref
from tailrace.main import main

def signal_once_the_server_is_imported(event, details):
    if event == "import" and details[0] == "fastapi":
        weakref.finalize(set(), signal.raise_signal, {sent})

sys.addaudithook(signal_once_the_server_is_imported)
main()
"""


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_that_lands_in_a_finalizer_is_not_lost(tiny_folder, sent, status):
    program = SIGNAL_IN_A_FINALIZER.format(sent=int(sent))
    command = [sys.executable, "-c", program, "serve", tiny_folder, "--port=0", "--device=cpu"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Traceback" in ended.stderr) == (status, False)
