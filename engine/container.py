"""The cores and the memory that this process may use: the machine's, or less in a container."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_CGROUPS, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and of the usage, and the prefix of the statistics.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores() -> int:
    """Part of a core does not count, since a thread that is throttled holds up the others."""
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for cgroup in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No limit is written "max", or -1.
                quota, period = (int(word) for one in files for word in _words(cgroup / one))
                counts += [max(quota // period, 1)] if quota > 0 else []
    return min(counts)


def free_memory() -> int:
    """In bytes. Cached files count as free, since the kernel drops them when it must."""
    amounts = [psutil.virtual_memory().available]
    for cgroup in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, usage = (int(*_words(cgroup / one)) for one in (limit_file, usage_file))
                words = _words(cgroup / "memory.stat")
                statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = (
                    statistics.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive")
                )
                amounts.append(max(limit - usage + sum(cached), 0))
    return min(amounts)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. A container may have only some of their folders."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_MOUNTS / controllers / one for one in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()


def return_freed_memory() -> None:
    """glibc keeps what was freed, which counts against the limit like memory in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def return_arrays_when_freed() -> None:
    """glibc otherwise comes to keep all under 32 MiB in its heap, which seldom shrinks."""
    mmap_threshold = -3
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**18)
