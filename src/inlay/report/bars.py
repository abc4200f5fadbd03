"""Show long steps on stderr: a bar on a terminal, and a few plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from inlay.progress import Advance

_SECONDS_BETWEEN_LINES = 10


class StepDisplay:
    def __init__(self) -> None:
        self._last_announced: str | None = None

    def __call__(self, name: str, total: int | None) -> AbstractContextManager[Advance]:
        if sys.stderr.isatty():
            return _bar(name, total)
        if name != self._last_announced:  # A step that comes in pieces, as a download does, is announced once.
            self._last_announced = name
            print(f"{name} ...", file=sys.stderr)
        return _lines(name, total)


@contextmanager
def _bar(name: str, total: int | None) -> Iterator[Advance]:
    columns = TextColumn("{task.description:<26}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _lines(name: str, total: int | None) -> Iterator[Advance]:
    done = 0
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{name}: {done} of {total}", file=sys.stderr)

    yield advance
