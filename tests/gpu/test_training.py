"""New weights under captured graphs, over NCCL too, and sleep."""

import pickle

import psutil
import pytest
import torch
from torch.cuda import nccl

from tailrace import LLM
from tailrace.errors import EngineError, RequestError
from tailrace.worker.nccl import Communicator
from tests.support import tiny
from tests.support.server import workers_of
from tests.training.support import PROMPT, Trainer, UniqueId, retrained

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "enable_admin": True, "max_num_seqs": 8, "max_num_batched_tokens": 64}
GPU |= {"kv_cache_tokens": 2048, "dtype": "bfloat16"}
# Under two host ids, NCCL lets two processes share a GPU, and joins them by a socket.
ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
SIZES = tiny.LLAMA | {"hidden_size": 192, "intermediate_size": 128}
MODELS = {
    "dense": ("llama", SIZES, {}),
    "experts": ("mixtral", SIZES | {"num_local_experts": 4}, {"quantize": "int8"}),
    "transformers": (
        "opt",
        {"hidden_size": 64, "ffn_dim": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
        {},
    ),
}


class NcclTrainer(Trainer):
    """Meets its workers as vLLM's does."""

    backend = "nccl"

    def join(self, store, size):
        self.store, nccl_id = store, nccl.unique_id()
        store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(nccl_id)))
        communicator = Communicator(size, nccl_id, 0)
        communicator.sum(torch.zeros(1, device="cuda"))

        def broadcast(chunk):
            communicator.broadcast(chunk.cuda(), 0)
            torch.cuda.synchronize()

        return broadcast


class Rig:
    def __init__(self, name, folder):
        kind, sizes, settings = MODELS[name]
        self.first = tiny.save(model := tiny.random_model(kind, **sizes), folder / "first")
        self.tensors = {name: each.clone() for name, each in model.named_parameters()}
        self.second = tiny.save(retrained(model), folder / "second")
        self._others = set(workers_of(psutil.Process()))
        self.llm = LLM(self.first, **GPU | settings)
        self.fresh = self.generate()

    def generate(self):
        return self.llm.generate([PROMPT * 3, [5]], max_tokens=6, seed=0, logprobs=2)

    def call(self, name, **fields):
        getattr(self.llm, name)(**fields)

    @property
    def workers(self):
        return set(workers_of(psutil.Process())) - self._others


@pytest.fixture(scope="module", params=MODELS)
def rig(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ONE_GPU | {"NCCL_HOSTID": "server"}).items():
            patch.setenv(name, value)
        rig = Rig(request.param, tmp_path_factory.mktemp("weights"))
        rig.is_native = request.param != "transformers"
        with rig.llm:
            yield rig


@pytest.mark.parametrize("level", [1, 2])
def test_it_wakes_with_the_same_bits(rig, level):
    rig.llm.sleep(level)
    rig.llm.wake_up()
    assert rig.generate() == rig.fresh


@pytest.mark.parametrize("kind", [Trainer, NcclTrainer])
def test_a_trainers_tensors(rig, kind, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "trainer")
    if not rig.is_native:
        with pytest.raises(RequestError, match="runs through transformers"):
            kind(rig.call).update(rig.tensors)
        return
    rig.llm.update_weights_from_disk(rig.second)
    kind(rig.call).update(rig.tensors)
    assert rig.generate() == rig.fresh
    rig.llm.sleep(2)
    rig.llm.wake_up()
    with pytest.raises(EngineError, match="send them again"):
        rig.generate()
    rig.llm.update_weights_from_disk(rig.first)


def test_a_folder_gives_the_bits_of_a_fresh_start(rig):
    workers = rig.workers
    rig.llm.update_weights_from_disk(rig.second)
    assert (second := rig.generate()) != rig.fresh
    assert (rig.workers == workers) == rig.is_native
    rig.workers.pop().kill()
    assert rig.generate() == second
    rig.llm.update_weights_from_disk(rig.first)
    assert rig.generate() == rig.fresh
