"""Real workers are killed and frozen under open streams."""

import contextlib
import functools
import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import Server, is_gone, suspended, wait_until
from tests.support.variants import VARIANTS


def body(index, **changes):
    fields = {"prompt": f"Stream {index} " * 8, "seed": index, "max_tokens": 120, "logprobs": 1}
    fields |= {"return_token_ids": True, "ignore_eos": True}
    if index % 4 == 1:
        fields |= {"top_p": 0.9, "frequency_penalty": 0.5, "stop": "zzz"}
    if index % 4 == 2:
        fields |= {"structured_outputs": {"regex": "([a-c]{3}-[0-9]{2} ){16}"}, "ignore_eos": False}
    return fields | changes


def with_faults(folder):
    """An environment in which workers obey the files in that folder."""
    paths = str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")
    return os.environ | {"FAULTS": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


class FaultyServer(Server):
    def __init__(self, model, folder, *flags):
        self.faults, flags = folder, ("--max-num-batched-tokens", 128, *flags)
        super().__init__(model, *flags, env=with_faults(folder))

    def arm(self, **fault):
        (self.faults / "next").write_text(json.dumps({"rank": 0, "crowd": 6} | fault))
        (self.faults / "next").rename(self.faults / "once.json")

    def follow(self, fields, on_comment=lambda: None, on_sent=lambda: None):
        """A stream's text, tokens, logprobs and errors, and how many comments kept it alive."""

        def trace(event, _):
            if event == "http11.send_request_body.complete":
                on_sent()

        content, options = b"", {"json": fields | {"stream": True}, "extensions": {"trace": trace}}
        with self.http.stream("POST", "/v1/completions", **options) as reply:
            for part in reply.iter_bytes():
                content += part
                if part.startswith(b": keep-alive"):
                    on_comment()
        *lines, done = filter(None, content.decode().split("\n\n"))
        assert (reply.status_code, done) == (200, "data: [DONE]")
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        parts = [event["choices"][0] for event in events if "choices" in event]
        output = {
            "text": "".join(part["text"] for part in parts),
            "tokens": [token for part in parts for token in part["token_ids"]],
            "logprobs": [top for part in parts for top in part["logprobs"]["top_logprobs"]],
            "errors": [event["error"] for event in events if "error" in event],
        }
        return output, sum(line.startswith(":") for line in lines)

    def follow_all(self, bodies, meanwhile=lambda: None):
        """The server finds them all at once, since a fault waits for a crowd."""
        sent = threading.Semaphore(0)
        with ThreadPoolExecutor(len(bodies)) as pool:
            with suspended(self.front):
                results = pool.map(functools.partial(self.follow, on_sent=sent.release), bodies)
                assert all(sent.acquire(timeout=120) for _ in bodies)
            meanwhile()
            outputs, comments = zip(*results, strict=True)
        return list(outputs), comments


BODIES = [body(index) for index in range(16)]


@pytest.fixture(scope="module")
def server_with(tiny_folder, tmp_path_factory):
    @functools.cache
    def start(ranks):
        folder = tmp_path_factory.mktemp("faults")
        flags = "--tensor-parallel-size", ranks, "--step-timeout", 3
        server = stack.enter_context(FaultyServer(tiny_folder, folder, *flags))
        server.undisturbed, _ = server.follow_all(BODIES)
        assert all(len(output["tokens"]) > 100 for output in server.undisturbed)
        return server

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("ranks", "fault", "phase"),
    [
        (1, signal.SIGKILL, "prefill"),
        (1, signal.SIGKILL, "decode"),
        (1, signal.SIGSTOP, "prefill"),
        (2, signal.SIGKILL, "prefill"),
        (2, signal.SIGSTOP, "decode"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_streams_go_on_unchanged(server_with, ranks, fault, phase):
    server = server_with(ranks)
    restarts, workers, late = server.metric("worker_restarts_total"), server.workers, []
    late_comments = itertools.count(1)

    def during_the_outage():
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.get("/live").status_code == 200
        late.append(server.follow(BODIES[0], on_comment=let_workers_start)[0])

    def let_workers_start():
        if next(late_comments) >= 3:  # a stream that has just written needs two turns for its first
            held.unlink(missing_ok=True)

    (held := server.faults / "held").touch()  # the outage lasts until the streams get comments
    server.arm(phase=phase, signal=fault, rank=ranks - 1)
    salted = [fields | {"cache_salt": f"{fault} {phase}"} for fields in BODIES]
    outputs, comments = server.follow_all(salted, during_the_outage)
    assert outputs + late == [*server.undisturbed, server.undisturbed[0]]
    assert not held.exists()
    assert sum(map(bool, comments)) >= 6  # the crowd that was in the fatal step
    assert server.http.get("/health").status_code == 200
    assert server.metric("worker_restarts_total") == restarts + 1
    assert server.metric("kv_cache_usage_perc") == 0
    assert [worker.is_running() for worker in workers] == [False] * ranks


def test_the_fork_server_is_kept_and_may_be_lost_or_frozen(server_with):
    server = server_with(1)

    def restart_after(harm):
        restarts, (worker,) = server.metric("worker_restarts_total"), server.workers
        fork_server = worker.parent()
        harm(fork_server, worker)
        wait_until(lambda: is_gone(worker))  # it outlives its fork server for a moment
        assert server.follow(BODIES[0])[0] == server.undisturbed[0]
        assert server.metric("worker_restarts_total") == restarts + 1
        return server.workers[0].parent() == fork_server

    assert restart_after(lambda _, worker: worker.kill())
    assert restart_after(lambda fork_server, worker: (fork_server.suspend(), worker.kill()))
    assert not restart_after(lambda fork_server, _: fork_server.kill())


def test_a_failed_restart_gets_a_new_fork_server(server_with):
    server = server_with(1)
    (worker,), logged = server.workers, len(server.log)
    fork_server = worker.parent()
    (server.faults / "unloadable_once").touch()
    worker.kill()
    wait_until(lambda: "failed. Worker 0 exited with status 3" in server.log[logged:])
    assert server.follow(BODIES[0])[0] == server.undisturbed[0]
    assert not fork_server.is_running()


def test_t5_streams_go_on_unchanged(tmp_path):
    VARIANTS["t5"].save(tmp_path / "t5")
    with FaultyServer(tmp_path / "t5", tmp_path) as server:
        undisturbed, _ = server.follow_all(BODIES)
        server.arm(phase="decode", signal=signal.SIGKILL, crowd=12)
        assert server.follow_all(BODIES)[0] == undisturbed
        assert server.metric("worker_restarts_total") == 1


def test_only_the_poison_fails_and_a_dead_end_fails_everyone(tiny_folder, tmp_path):
    with FaultyServer(tiny_folder, tmp_path) as server:
        undisturbed, _ = server.follow_all(BODIES)
        in_decode = body(0, prompt="Secret", top_k=220)
        (poisoned, *others), _ = server.follow_all([in_decode, *BODIES])
        assert others == undisturbed
        assert [error["code"] for error in poisoned["errors"]] == ["crashes_worker"]
        assert len(poisoned["tokens"]) == 20 - len("_Secret")
        assert server.metric("worker_restarts_total") == 3
        assert "Secret" not in server.log

        (tmp_path / "unloadable").touch()
        server.arm(phase="decode", signal=signal.SIGKILL, crowd=len(BODIES))
        outputs, _ = server.follow_all([body(4 * i, max_tokens=900) for i in range(len(BODIES))])
        for output in outputs:
            assert "could not be restarted" in output["errors"][0]["message"]
        assert server.process.wait(60) == 1
