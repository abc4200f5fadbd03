"""Time a command, and find the peak memory of its whole process tree."""

import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

INLAY = (sys.executable, "-m", "inlay")


class CommandError(Exception):
    pass


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):  # Any of them may end at any moment.
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def measured(
    *command: object, quiet: bool = False, environment: Mapping[str, str] | None = None
) -> tuple[bytes, float, int]:
    """What the command printed, its wall-clock seconds and its peak bytes, sampled every 50 ms."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as printed:
        stderr = printed if quiet else None
        with psutil.Popen(list(map(str, command)), stdout=printed, stderr=stderr, env=environment) as process:
            while process.poll() is None:
                peak = max(peak, resident_bytes(process))
                time.sleep(0.05)
        printed.seek(0)
        return printed.read(), time.perf_counter() - started, peak


def run_inlay(*arguments: object, environment: Mapping[str, str] | None = None) -> tuple[dict, float, int]:
    """The command's own report, with its seconds and peak bytes."""
    printed, seconds, peak = measured(*INLAY, *arguments, "--json", environment=environment)
    if not printed:
        raise CommandError(f"`inlay {arguments[0]}` ended with no report, at a peak of {peak / 2**30:.1f} GiB.")
    report = json.loads(printed)
    if "error" in report:
        raise CommandError(str(report["error"]))
    return report, seconds, peak


def in_child_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function in a process of its own, which is the only sure way to get all of its memory back."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
