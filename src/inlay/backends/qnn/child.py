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


class Team:
    """The workers that several threads have started, so that one thread can end them all."""

    def __init__(self) -> None:
        self._workers: list[subprocess.Popen[bytes]] = []
        self._is_dismissed = False

    def join(self, worker: subprocess.Popen[bytes]) -> None:
        self._workers.append(worker)
        if self._is_dismissed:
            worker.kill()

    def dismiss(self) -> None:
        self._is_dismissed = True
        for worker in self._workers:
            worker.kill()


_team: ContextVar[Team | None] = ContextVar("team", default=None)
_Result = TypeVar("_Result")


def side_by_side(tasks: Sequence[Callable[[], _Result]], at_once: int) -> list[_Result]:
    """Run tasks that wait on workers. The first failure, or an interrupt, ends every worker."""
    if min(at_once, len(tasks)) < 2:
        return [task() for task in tasks]
    team = Team()
    with ThreadPoolExecutor(at_once, initializer=_team.set, initargs=(team,)) as pool:
        try:
            futures = [pool.submit(task) for task in tasks]
            # Windows delivers no Ctrl-C to a wait that has no end.
            while (state := wait(futures, timeout=0.5, return_when=FIRST_EXCEPTION)).not_done:
                for future in state.done:
                    future.result()
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            team.dismiss()


def events(job: Job, log: Path) -> Generator[Event]:
    # With a fixed threshold, glibc hands each large block back as it is freed, which lowers the compiler's peak.
    error = None
    environment = {"MALLOC_MMAP_THRESHOLD_": "131072", **os.environ}
    with (
        log.open("ab") as noise,
        subprocess.Popen(
            WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=noise, env=environment
        ) as worker,
    ):
        assert worker.stdin
        assert worker.stdout
        try:
            if team := _team.get():
                team.join(worker)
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
