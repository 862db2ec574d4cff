"""How many threads a rank may keep busy."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_FEW_CORES = 4  # up to here, the front process shares a core rather than have one to itself


def thread_count(ranks: int, root: Path = Path("/")) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    cpus, cores = _cpus_and_cores(root)
    allowed = int(min([cpus, *_quotas(root)]))
    return max(1, min(cores, allowed - (allowed > _FEW_CORES)) // ranks)


def _cpus_and_cores(root: Path) -> tuple[int, int]:
    """Two hardware threads of one core share its vector units, so only one is worth using."""
    if not hasattr(os, "sched_getaffinity"):
        cpus = os.cpu_count() or 1
        return cpus, psutil.cpu_count(logical=False) or cpus
    allowed = os.sched_getaffinity(0)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len(allowed), len({_read(root / siblings.format(cpu)) or cpu for cpu in allowed})


def _quotas(root: Path) -> list[float]:
    """In cpus, of this process's control groups and those above them, in both versions."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(ValueError):  # no such files, or "max"
                quota, period = map(int, " ".join(_read(folder / name) for name in files).split())
                quotas += [quota / period] if quota > 0 else []
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
