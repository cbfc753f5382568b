"""The cores and memory that this process may use, within its container's limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores(root: Path = _ROOT) -> int:
    """A quota is rounded down: threads that wait for each other would all be throttled together."""
    cores = visible_cores()
    for group in _groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # another version of cgroups, or the word "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, max(quota // period, 1))
    return cores


def available_bytes(root: Path = _ROOT) -> int:
    """Cached files count as free, since the system gives them up."""
    available: int = psutil.virtual_memory().available
    for group in _groups(root, "memory"):
        for limit, taken in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                available = min(available, int((group / limit).read_text()) - int(used[taken]))
    return max(available, 0)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, any of which may set a limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, PurePosixPath(name.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))
