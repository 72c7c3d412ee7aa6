"""The cores and memory that this process may really use, and the memory that it uses now."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SHARE_OF_FREE_MEMORY = 0.8


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that affinity, and the CPU quota of every enclosing cgroup, allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroups("cpu", root):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    """Return the default budget in bytes: most of what is free, within every cgroup's limit."""
    limits = [psutil.virtual_memory().available + resident_bytes()]
    for folder in _cgroups("memory", root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return int(min(limits) * _SHARE_OF_FREE_MEMORY)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    # On Linux, getrusage starts from the peak of the parent process.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and all above it, since Slurm sets its limits partway up."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                inner = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (inner, *inner.parents))


def _numbers(file: Path) -> list[int]:
    """Return the integers in a file, or none if it is absent or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
