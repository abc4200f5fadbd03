"""The cores, memory and packages that this process may use."""

import contextlib
import ctypes
import gc
import importlib.metadata
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path

from inlay.errors import InputError

# Each version of Linux's control groups has a file with a container's limit, and a name for the memory that the
# container holds and cannot drop.
_CONTROL_GROUPS = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)

process_is_ours = threading.Event()  # The `inlay` command sets it.


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory(*, with_swap: bool = False) -> int:
    import psutil  # A compiler's process loads this module too, and should stay small.

    free = int(psutil.virtual_memory().available)
    if with_swap:
        # Windows tells the use of its page file through performance counters, which may be turned off.
        with contextlib.suppress(RuntimeError):
            free += psutil.swap_memory().free
    for limit, held in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            lines = limit.with_name("memory.stat").read_text().splitlines()
            counts = dict(line.split() for line in lines)
            free = min(free, int(limit.read_text()) - int(counts[held]))
    return free


def total_memory() -> int:
    import psutil

    total = int(psutil.virtual_memory().total)
    for limit, _ in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return total


def require_memory(needed: int, purpose: str, smaller: str = "fewer context lengths") -> None:
    free = free_memory(with_swap=True)
    if free < needed:
        raise InputError(
            f"{purpose} needs about {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB are free.",
            f"close other programs, or use a larger machine, a smaller model or {smaller}",
        )


def release_memory() -> None:
    """Return freed memory to the system. Graphs are cycles, which wait for the collector, and glibc keeps the rest."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def jobs_at_once(bytes_per_job: int) -> int:
    jobs = min(cores(), free_memory() // bytes_per_job)
    return max(jobs, 1)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector, which would walk a large graph again and again, and find next to nothing.

    That is for the whole process, so in a user's program the collector is left alone.
    """
    pauses = process_is_ours.is_set() and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
