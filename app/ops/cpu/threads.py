"""How many threads a rank may keep busy."""

import os
from pathlib import Path

from .cgroups import cpu_quota

_FEW_CORES = 4  # up to here, the front process shares a core rather than have one to itself


def thread_count(ranks: int, root: Path = Path("/")) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    cpus = os.sched_getaffinity(0)
    # Two hardware threads of one core share its vector units, so only one is worth using.
    cores = len({_core_of(cpu, root) for cpu in cpus})
    allowed = int(min(len(cpus), cpu_quota(root)))
    return max(1, min(cores, allowed - (allowed > _FEW_CORES)) // ranks)


def _core_of(cpu: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text() if siblings.exists() else str(cpu)
