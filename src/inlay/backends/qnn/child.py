"""Run the worker, in which Qualcomm's libraries can print and crash as they like."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from inlay.backends.qnn.jobs import Event, Job
from inlay.logs import vendor_log
from inlay.tool import crash

WORKER_COMMAND = (sys.executable, "-P", "-m", "inlay.backends.qnn.worker")


class WorkerError(Exception):
    """The worker failed or crashed. The text completes a sentence that begins with the compiler."""


class _WorkerGroup:
    """The workers that several threads have started, so that one thread can kill them all."""

    def __init__(self) -> None:
        self._workers: list[subprocess.Popen[bytes]] = []
        self._is_killed = False

    def add(self, worker: subprocess.Popen[bytes]) -> None:
        self._workers.append(worker)
        if self._is_killed:
            worker.kill()

    def kill(self) -> None:
        """Kill every worker, and any that is added later."""
        self._is_killed = True
        for worker in self._workers:
            worker.kill()


_group: ContextVar[_WorkerGroup | None] = ContextVar("worker_group", default=None)
_Result = TypeVar("_Result")


def run_in_parallel(tasks: Sequence[Callable[[], _Result]], at_once: int) -> list[_Result]:
    """Run tasks that wait on workers. The first failure, or an interrupt, ends every worker."""
    if min(at_once, len(tasks)) < 2:
        return [task() for task in tasks]
    group = _WorkerGroup()
    with ThreadPoolExecutor(at_once, initializer=_group.set, initargs=(group,)) as pool:
        try:
            futures = [pool.submit(task) for task in tasks]
            while True:
                # Windows delivers no Ctrl-C to a wait that has no end.
                done, not_done = wait(futures, timeout=0.5, return_when=FIRST_EXCEPTION)
                if not not_done:
                    return [future.result() for future in futures]
                for future in done:
                    future.result()  # This raises the task's error, if it had one.
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            group.kill()


def events(job: Job, log: Path) -> Generator[Event]:
    """Run the job in a new worker, and yield its events. What the vendor's libraries print is appended to `log`."""
    error = None
    # With a fixed threshold, glibc hands each large block back as it is freed, which lowers the compiler's peak.
    environment = {"MALLOC_MMAP_THRESHOLD_": "131072", **os.environ}
    with (
        log.open("ab") as log_file,
        subprocess.Popen(
            WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file, env=environment
        ) as worker,
    ):
        assert worker.stdin
        assert worker.stdout
        try:
            group = _group.get()
            if group:
                group.add(worker)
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
    if not error and status == 0:
        return
    if log != vendor_log():
        with log.open("rb") as source, vendor_log().open("ab") as kept:
            shutil.copyfileobj(source, kept)
    if error:
        first_line = error.splitlines()[0]
        raise WorkerError(f"failed: {first_line[:400]}")
    raise WorkerError(crash(status))
