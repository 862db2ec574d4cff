"""The limits that control groups, of version 1 or 2, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil


def cpu_quota(root: Path = Path("/")) -> float:
    """In CPUs. Infinite if there is none."""
    lowest = inf
    for folder, v2 in _groups("cpu", root):
        files = ("cpu.max",) if v2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(OSError, ValueError):  # no such files, or "max"
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                lowest = min(lowest, quota / period)
    return lowest


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take. The page cache gives way, so it counts too."""
    available = int(psutil.virtual_memory().available)
    for folder, v2 in _groups("memory", root):
        # Past memory.high, the kernel slows a group almost to a stop.
        limits = ("memory.max", "memory.high") if v2 else ("memory.limit_in_bytes",)
        for name in limits:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((folder / name).read_text())
                available = min(available, limit - _memory_held(folder, v2))
    return max(available, 0)


def _memory_held(folder: Path, v2: bool) -> int:
    """By the group and those below it. Files in /dev/shm are on neither list of cached pages."""
    usage, prefix = ("memory.current", "") if v2 else ("memory.usage_in_bytes", "total_")
    held = int((folder / usage).read_text())
    with suppress(FileNotFoundError):  # gVisor has no statistics
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        held -= sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return held


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's group and of each above it, and whether it is of version 2."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in group, *group.parents:
                    yield root / "sys/fs/cgroup" / controllers / level, not controllers
