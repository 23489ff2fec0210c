"""Facts about this host's processor and memory, within the limits of its container."""

import math
import os
import platform
from functools import cache
from pathlib import Path

import psutil


@cache
def _cpuinfo() -> dict[str, str]:
    file = Path("/proc/cpuinfo")
    first_core = file.read_text().split("\n\n")[0] if file.exists() else ""
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first_core.splitlines())}


def _cgroup(name: str) -> list[int]:
    """The numbers in a cgroup file; none where it is absent or sets no limit."""
    file = Path("/sys/fs/cgroup") / name
    words = file.read_text().split() if file.exists() else []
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
    return min([psutil.virtual_memory().available, *_cgroup("memory.max")])
