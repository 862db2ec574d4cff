"""How the back end fits its host: the compiler, the cache on disk, threads and memory."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from tailrace.ops.cpu import CpuOps, library
from tailrace.ops.cpu.cgroups import available_memory
from tailrace.ops.cpu.memory import empty
from tailrace.ops.cpu.threads import thread_count
from tailrace.ops.reference import ReferenceOps
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)
    library.load_kernels().set_threads(1)


@pytest.mark.parametrize("family", ["gpt2", "qwen2-window", "bloom", "t5"])
def test_output_is_the_same_for_any_thread_count(family, tmp_path, monkeypatch):
    VARIANTS[family].save(tmp_path)
    outputs = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        outputs.append(Offline(tmp_path).run(PROMPTS, 8, temperature=0.9, top_p=0.9))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_stay_so_and_lose_nothing(stored, tmp_path):
    model = tiny.tiny_llama(tie_word_embeddings=True).to(stored)
    narrow = Offline(tiny.save(model, tmp_path / "narrow"))
    wide = Offline(tiny.save(model.float(), tmp_path / "wide"))
    assert narrow.ready.dtype == "float32"
    assert narrow.ready.weight_bytes < 2.2 * model.num_parameters()
    assert narrow.run(PROMPTS, 8) == wide.run(PROMPTS, 8)
    assert not [part for part in psutil.Process().memory_maps() if str(tmp_path) in part.path]


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -include no-such-header.h", "cc '"])
def test_without_a_compiler_the_reference_ops_serve(
    compiler, tiny_model, tiny_folder, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setenv("CC", compiler)
        engine = Offline(tiny_folder)
    [warning] = caplog.messages
    assert "tuned CPU kernels are unavailable" in warning
    assert "\n" not in warning
    assert isinstance(engine.runner.ops, ReferenceOps)
    outputs = engine.run(PROMPTS, 8, score=True)
    assert logprob_errors(tiny_model, PROMPTS[0], outputs[0]).max() < 1e-3
    assert engine.reset(budget=50).run(PROMPTS[::-1], 8, score=True)[::-1] == outputs


def test_the_library_is_built_once_and_again_when_it_must_be(tmp_path):
    """Each load is a process of its own, on stand-in sources that compile at once."""
    source, cache = tmp_path / "kernels.c", tmp_path / "cache"
    script = (
        "import pathlib, runpy, sys; load = runpy.run_path(sys.argv[1])['load_kernels'];"
        "load.__globals__.update(SOURCES=pathlib.Path(sys.argv[2]), _SIGNATURES={});"
        "print(load().version())"
    )

    def load(home=cache):
        command = [sys.executable, "-c", script, library.__file__, tmp_path]
        return int(subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(home)}))

    source.write_text("int version(void) { return 1; }")
    with ThreadPoolExecutor() as ranks:
        assert list(ranks.map(load, [cache] * 3)) == [1, 1, 1]
    [built] = (cache / "tailrace").iterdir()
    written = built.stat().st_mtime_ns
    assert (load(), built.stat().st_mtime_ns) == (1, written)
    whole = built.read_bytes()
    for damaged in b"", whole[:4096], whole[:4096].ljust(len(whole), b"\0"):
        built.write_bytes(damaged)
        assert load() == 1
        assert built.read_bytes() != damaged
    source.write_text("int version(void) { return 2; }")
    assert load() == 2
    assert load(home=source) == 2  # no folder can be made there


def test_threads_sleep_when_there_is_no_work():
    linear = CpuOps(CPU, torch.float32, 4).linear(torch.ones(512, 512), None)
    assert linear(torch.ones(1, 512)).eq(512).all()
    others = [t.id for t in psutil.Process().threads() if t.id != threading.get_native_id()]
    assert len(others) >= 3
    for _ in range(1000):
        if all(psutil.Process(thread).status() == "sleeping" for thread in others):
            return
        time.sleep(0.01)
    pytest.fail("A thread is still running.")


def test_callers_on_several_threads_do_not_disturb_each_other():
    linear = CpuOps(CPU, torch.float32, 4).linear(torch.ones(256, 256), None)

    def is_right(value):
        return bool(linear(torch.full((3, 256), float(value))).eq(256 * value).all())

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(is_right, range(2000)))


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if text else "")


V1, V2 = "3:cpu,cpuacct:/pod/box\n2:memory:/other", "0::/pod/box"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cpus", "ranks", "groups", "files", "wanted"),
    [
        (2, 1, "", {}, 2),
        (2, 3, "", {}, 1),
        (16, 1, "", {}, 15),
        (16, 2, "", {}, 7),
        (16, 1, "", {SIBLINGS.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}, 8),
        (16, 1, V2, {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}, 15),
        (16, 1, V2, {"sys/fs/cgroup/pod/box/cpu.max": "50000 100000\n"}, 1),
        (16, 1, V2, {"sys/fs/cgroup/pod/cpu.max": "350000 100000\n"}, 3),
        *(
            (
                16,
                1,
                V1,
                {
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
                },
                wanted,
            )
            for quota, wanted in (("-1\n", 15), ("800000\n", 7))
        ),
    ],
)
def test_the_thread_count(cpus, ranks, groups, files, wanted, tmp_path, monkeypatch):
    write_files(tmp_path, files | {"proc/self/cgroup": groups})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert thread_count(ranks, tmp_path) == wanted
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert thread_count(ranks, tmp_path) == 5


def v2_memory(group, limit, used, high="max"):
    stat = "anon 1\nfile 90\nshmem 60\ninactive_file 20\nactive_file 10"
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in files.items()}


def v1_memory(group, limit, used):
    stat = "inactive_file 1\ntotal_cache 90\ntotal_inactive_file 20\ntotal_active_file 10"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("", {}, 5000),
        (V2, v2_memory("pod/box", "max", 400), 5000),
        (V2, v2_memory("pod/box", 9000, 400), 5000),
        (V2, v2_memory("pod/box", 1000, 400), 630),
        (V2, v2_memory("pod/box", 1000, 400, high=800), 430),
        (V2, v2_memory("pod/box", 1000, 400, high=300), 0),
        (V2, v2_memory("pod/box", 1000, 400) | v2_memory("pod", 2000, 1900), 130),
        ("0::/", v2_memory(".", 1000, 400), 630),
        (V1, v1_memory("other", 2**63 - 4096, 400), 5000),
        (V1, v1_memory("other", 1000, 400) | v1_memory("pod/box", 100, 90), 630),
        (V1, v1_memory(".", 1000, 400), 630),  # Docker mounts the container's group as the root
    ],
)
def test_available_memory(groups, files, wanted, tmp_path, monkeypatch):
    write_files(tmp_path, files | {"proc/self/cgroup": groups})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert available_memory(tmp_path) == wanted


def test_large_activations_share_memory_only_once_they_are_dropped():
    rng, live, addresses = random.Random(0), {}, set()
    for value in range(200):
        tensor = empty(rng.choice([1, 40, 100, 300]), 1001, torch.float32).fill_(value)
        addresses.add(tensor.data_ptr())
        live[value] = tensor[:, 1:]  # a view alone must keep it
        if len(live) > 5:
            dropped = rng.choice(list(live))
            assert live.pop(dropped).eq(dropped).all()
    assert len(addresses) < 150
    assert empty(2**14, 2**14, torch.float32).shape == (2**14, 2**14)  # larger than the workspace
