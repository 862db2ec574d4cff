"""Sleep, pauses and the prefix cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import pytest

from tests.models.test_fallback import OPT
from tests.reliability.test_recovery import FaultyServer
from tests.support import tiny
from tests.support.server import Server, wait_until
from tests.training.support import (
    REQUEST,
    bits,
    fresh_prompt_bits,
    kill_worker,
    pause_during,
    post,
    retrained,
)

UPDATE = "/update_weights_from_disk"


def is_sleeping(server):
    return server.http.get("/is_sleeping").json()["is_sleeping"]


def cached_tokens(server):
    return server.complete(**REQUEST)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("level", [1, 2])
def test_it_wakes_with_the_same_bits(server, level):
    before = bits(server)
    post(server, f"/sleep?level={level}")
    assert "/wake_up" in post(server, "/v1/completions", 503, **REQUEST)
    post(server, "/wake_up?tags=weights")
    assert is_sleeping(server)
    post(server, "/wake_up?tags=kv_cache")
    assert not is_sleeping(server)
    assert cached_tokens(server) == 0
    assert bits(server) == before


def test_an_update_in_its_sleep(server, new_folder):
    post(server, "/sleep?level=2")
    post(server, UPDATE, model_path=str(new_folder))
    assert is_sleeping(server)
    post(server, "/wake_up")
    assert bits(server)[0] == fresh_prompt_bits(new_folder)


def test_its_folder_is_deleted_while_it_has_no_copy(server, tiny_folder, new_folder, tmp_path):
    folder, workers = shutil.copytree(tiny_folder, tmp_path / "checkpoint"), server.workers
    post(server, UPDATE, model_path=str(folder))
    post(server, "/sleep?level=2")
    shutil.rmtree(folder)
    for path in "/wake_up", "/sleep", "/wake_up?tags=weights", "/wake_up?tags=kv_cache":
        post(server, path)
    assert not is_sleeping(server)
    assert UPDATE in post(server, "/v1/completions", 503, **REQUEST)
    post(server, UPDATE, model_path=str(new_folder))
    assert (bits(server)[0], server.workers) == (fresh_prompt_bits(new_folder), workers)


def test_weights_that_cannot_be_read_in_place_get_new_workers(tmp_path):
    old = tiny.save(model := tiny.random_model("opt", **OPT), tmp_path / "old")
    new = tiny.save(retrained(model), tmp_path / "new")
    (tmp_path / "in_place").touch()
    with FaultyServer(old, tmp_path, "--enable-admin") as server:
        before, workers = bits(server), server.workers
        post(server, "/sleep?level=2")
        post(server, "/wake_up?tags=weights")
        assert not is_sleeping(server)
        assert bits(server) == before
        assert len({*workers, *server.workers}) == 2
        post(server, UPDATE, model_path=str(new))
        assert bits(server)[0] == pytest.approx(fresh_prompt_bits(new), abs=1e-4)


def test_a_worker_that_dies_asleep_is_replaced_on_waking(server):
    before = bits(server)
    post(server, "/sleep")
    kill_worker(server)
    post(server, "/sleep")  # which waits for all that recovery does by itself
    assert not server.workers
    post(server, "/wake_up")
    assert bits(server) == before


def test_an_open_request_keeps_its_bits_through_all_of_it(server):
    wanted = server.choice(**REQUEST)
    with ThreadPoolExecutor() as pool:
        request = pause_during(server, "keep", pool, lambda: server.choice(**REQUEST))
        for path in "/reset_prefix_cache", "/sleep", "/resume":
            post(server, path)
        assert not request.done()
        post(server, "/wake_up")
        post(server, "/sleep")
    assert request.result() == wanted


def test_sigterm_ends_a_call_that_is_under_way(tiny_folder):
    with Server(tiny_folder, "--enable-admin") as server, ThreadPoolExecutor() as pool:
        post(server, "/pause")  # so that no step gets ahead of the command
        server.workers[0].suspend()
        sleeping = pool.submit(post, server, "/sleep", 503)

        def is_refused():
            with suppress(httpx.ReadTimeout):
                return server.http.post("/v1/completions", json=REQUEST, timeout=1).is_error

        wait_until(is_refused)
        server.process.terminate()
        assert "shutting down" in sleeping.result()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_reset_prefix_cache(server):
    cached_tokens(server)
    assert cached_tokens(server)
    assert server.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached_tokens(server) == 0


def test_a_pause_holds_new_requests_and_may_abort_open_ones(server):
    with ThreadPoolExecutor() as pool:
        refused = partial(post, server, "/v1/completions", 503, **REQUEST)
        aborted = pause_during(server, "abort", pool, refused)
        assert "paused" in aborted.result()
        with server.send("/v1/completions", **REQUEST):
            wait_until(lambda: server.metric("num_requests_waiting"))
        wait_until(lambda: not server.metric("num_requests_open"))
        assert not server.metric("num_requests_waiting")
        held = pool.submit(server.choice, **REQUEST)
        wait_until(lambda: server.metric("num_requests_waiting"))
        assert not held.done()
        post(server, "/resume")
    assert held.result() == server.choice(**REQUEST)
