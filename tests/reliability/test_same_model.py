"""Every rank, and every rank that replaces one, runs the same files on the same kind of device."""

import asyncio
import os
import shutil

import pytest

from tailrace.config import EngineSettings
from tailrace.engine.executors.ranks import Ranks
from tailrace.engine.supervisor import Supervisor
from tailrace.errors import EngineError, StartupError
from tailrace.protocol import Ready
from tests.support.server import Server, read_events, suspended
from tests.support.variants import edit_tensors

H100 = "H100", "bfloat16"


class ScriptedRanks(Ranks):
    """Their own executor. Each start reports `hardware`, after calling `while_loading`."""

    def __init__(self, *hardware):
        super().__init__()
        self.hardware, self.while_loading = hardware, lambda: None

    def start_ranks(self):
        self.inbox = asyncio.Queue()
        return self

    async def connect(self):
        self.while_loading()
        sizes = dict.fromkeys({*Ready.__struct_fields__} - {"device", "dtype", "findings"}, 1)
        for device, dtype in self.hardware:
            self.inbox.put_nowait(Ready(device=device, dtype=dtype, **sizes))

    def load(self, start): ...
    def reap(self): ...
    def close(self): ...
    async def _report_loss(self, rank): ...


def start_and_restart(ranks, folder, between=lambda: None, adapters=(), **settings):
    async def run():
        supervisor = Supervisor(EngineSettings(tensor_parallel_size=2, **settings), ranks)
        supervisor.load(folder, 1, dict(adapters))
        await supervisor.wait_until_ready(lambda _: None)
        await supervisor.restart()
        between()
        await supervisor.restart()

    asyncio.run(run())


def change_one_weight(folder):
    def change(tensors):
        tensors["model.norm.weight"][0] += 1
        return tensors

    edit_tensors(folder, change)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize("other", [("A100", "bfloat16"), ("H100", "float16")])
def test_ranks_that_differ(folder, other):
    words = f"on {other[0]} in {other[1]}, but an earlier one on H100 in bfloat16"
    with pytest.raises(StartupError, match=words):
        start_and_restart(ScriptedRanks(H100, other), folder)
    ranks = ScriptedRanks(H100, H100)
    with pytest.raises(EngineError, match=words):
        start_and_restart(ranks, folder, lambda: setattr(ranks, "hardware", [other, other]))


def test_a_draft_model_that_was_saved_over(tiny_folder, folder):
    with pytest.raises(EngineError, match=r"model/model\.safetensors has changed"):
        start_and_restart(
            ScriptedRanks(H100, H100),
            tiny_folder,
            lambda: change_one_weight(folder),
            speculate=str(folder),
        )


def test_an_adapter_that_was_saved_over(tiny_folder, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (weights := tmp_path / "adapter_model.safetensors").write_text("old")
    ranks, adapters = ScriptedRanks(H100, H100), {"a": tmp_path}
    with pytest.raises(EngineError, match=r"adapter_model\.safetensors has changed"):
        start_and_restart(ranks, tiny_folder, lambda: weights.write_text("new"), adapters)


def test_weights_that_change_during_a_load_and_keep_their_date(folder):
    def rewrite():
        status = weights.stat()
        weights.write_bytes(weights.read_bytes()[::-1])
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))

    ranks, weights = ScriptedRanks(H100, H100), folder / "model.safetensors"
    ranks.while_loading = rewrite
    with pytest.raises(StartupError, match=r"model\.safetensors has changed"):
        start_and_restart(ranks, folder)


def test_files_that_workers_do_not_read_may_change(folder):
    start_and_restart(ScriptedRanks(H100, H100), folder, (folder / "README.md").touch)


def test_a_stream_never_goes_on_with_other_weights(folder):
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with Server(folder) as server:
        change_one_weight(folder)
        (worker,) = server.workers
        with suspended(worker), server.http.stream("POST", "/v1/completions", json=body) as reply:
            server.advance([worker], tokens=1)
            worker.kill()
            errors = [event["error"] for event in read_events(reply) if "error" in event]
        assert "model.safetensors has changed" in errors[0]["message"]
        assert server.process.wait(60) == 1
