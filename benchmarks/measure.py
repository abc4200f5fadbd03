"""Time a command, and find the peak memory of its whole process tree."""

import contextlib
import json
import sys
import tempfile
import time

import psutil

INLAY = (sys.executable, "-m", "inlay")


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):  # Any of them may end at any moment.
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def measured(*command: object, quiet: bool = False) -> tuple[bytes, float, int]:
    """What the command printed, its wall-clock seconds and its peak bytes, sampled every 50 ms."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as printed:
        with psutil.Popen(list(map(str, command)), stdout=printed, stderr=printed if quiet else None) as process:
            while process.poll() is None:
                peak = max(peak, resident_bytes(process))
                time.sleep(0.05)
        printed.seek(0)
        return printed.read(), time.perf_counter() - started, peak


def inlay(*arguments: object) -> tuple[dict, float, int]:
    """The command's own report, with its seconds and peak bytes."""
    printed, seconds, peak = measured(*INLAY, *arguments, "--json")
    report = json.loads(printed)
    if "error" in report:
        sys.exit(report["exit_status"])
    return report, seconds, peak
