"""Run the worker, in which Qualcomm's libraries can print and crash as they like."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path

from inlay.backends.qnn.jobs import Event, Job, TrialJob
from inlay.backends.tool import crash
from inlay.logs import vendor_log

WORKER_COMMAND = (sys.executable, "-P", "-m", "inlay.backends.qnn.worker")


class WorkerError(Exception):
    """Its text completes a sentence that begins with the compiler."""


def events(job: Job | TrialJob, log: Path) -> Generator[Event]:
    error = None
    with (
        log.open("ab") as noise,
        subprocess.Popen(WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=noise) as worker,
    ):
        assert worker.stdin
        assert worker.stdout
        try:
            with contextlib.suppress(OSError), worker.stdin:  # A worker that died early is reported below.
                worker.stdin.write(job.model_dump_json().encode())
            for line in worker.stdout:
                if line.startswith(b"{") and line.endswith(b"\n"):
                    event = Event.model_validate_json(line)
                    error = event.error or error
                    yield event
            status = worker.wait()
        finally:
            worker.kill()
            worker.wait()
    if error or status:
        if log != vendor_log():
            with log.open("rb") as source, vendor_log().open("ab") as kept:
                shutil.copyfileobj(source, kept)
        raise WorkerError(f"failed: {error.splitlines()[0][:400]}" if error else crash(status))
