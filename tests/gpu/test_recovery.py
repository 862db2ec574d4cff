"""A forked worker on a GPU, whose weights come in the background and whose graphs come late."""

import pytest

from tests.support.server import Server

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flags", [(), ("--speculate", "ngram")])
def test_a_new_worker_gives_the_same_bits(tiny_folder, flags):
    body = {"prompt": ["ab" * n for n in (1, 9, 40)], "max_tokens": 40, "seed": 1, "logprobs": 2}
    with Server(tiny_folder, "--kv-cache-tokens", 8192, *flags, device="cuda") as server:
        wanted, (worker,) = server.complete(**body)["choices"], server.workers
        fork_server = worker.parent()
        worker.kill()
        assert server.complete(**body)["choices"] == wanted
        assert server.metric("worker_restarts_total") == 1
        assert server.workers[0].parent() == fork_server
        assert not any(file.path.startswith("/dev/nvidia") for file in fork_server.memory_maps())
