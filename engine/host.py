"""How many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .sizes import parse_size


def usable_cores(system: Path = Path("/")) -> int:
    """The physical cores that this process may use, by its affinity and its cgroups' quotas."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        # Two hyperthreads share one set of multipliers, which one thread of ours fills.
        siblings = system / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(_read(siblings) or str(cpu))
    quota = math.inf
    for folder in _cgroups(system):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if all(field.isdigit() for field in fields):
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return max(1, int(min(len(cores), quota)))


def available_memory(system: Path = Path("/")) -> int:
    """The bytes that are free, within its cgroups' limits; or what MOKOSH_MEMORY says."""
    if stated := os.environ.get("MOKOSH_MEMORY"):
        return parse_size("MOKOSH_MEMORY", stated)
    import psutil

    free: int = psutil.virtual_memory().available
    for folder in _cgroups(system):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # Cached files are left out of what is used: they give way.
            words = _read(folder / "memory.stat").split()
            used = dict(zip(words[::2], words[1::2], strict=False))
            free = min(free, int(limit) - int(used.get("anon") or used.get("total_rss") or 0))
    return max(0, free)


def _cgroups(system: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, version 1 or 2, and of all those above them."""
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            yield system / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
