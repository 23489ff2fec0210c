"""Facts about this host's processor and memory, within the limits of its container."""

import math
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

CGROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a group's controllers, of which version 2 lists none: its limit, its usage, and the prefix of its statistics.
MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


@cache
def _cpuinfo() -> dict[str, str]:
    first_core = _text(Path("/proc/cpuinfo")).split("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first_core.splitlines())}


def _cgroup(name: str) -> list[int]:
    """The numbers in a cgroup file; none where it is absent or sets no limit."""
    words = _text(CGROUPS / name).split()
    return [] if "max" in words else [int(word) for word in words]


def processor() -> str:
    return _cpuinfo().get("model name") or platform.machine()


def flags() -> list[str]:
    return sorted((_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split())


def cores() -> int:
    """Physical cores that this process may use: matrix products gain nothing from hyper-threads."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory() -> int:
    """In bytes: what the host has, or less if a control group that holds this process is nearer its limit."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    for line in _text(OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in MEMORY_FILES:
            continue
        limit_file, usage_file, prefix = MEMORY_FILES[controllers]
        # A container may be told its path on the host, and see its own group as the root.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = CGROUPS / controllers / group
            if (limit := _text(folder / limit_file).strip()).isdigit():
                stat = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                # The kernel drops cached files before it refuses memory.
                cached = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield max(0, int(limit) - max(0, int(_text(folder / usage_file) or 0) - cached))
