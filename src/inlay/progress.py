"""Long steps announce themselves here. They are silent unless a caller, such as the CLI, asks to show them."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]
_Value = TypeVar("_Value")

_display: ContextVar[Display | None] = ContextVar("display", default=None)
_seconds: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)


@contextmanager
def _setting(variable: ContextVar[_Value | None], value: _Value) -> Iterator[_Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def shown_on(display: Display) -> AbstractContextManager[Display]:
    return _setting(_display, display)


def silenced() -> AbstractContextManager[Display]:
    return shown_on(_no_display)


@contextmanager
def _no_display(_name: str, _total: int | None) -> Iterator[Advance]:
    yield lambda _amount: None


@contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Collect the seconds of the steps inside the block, by name, and at its end their "total"."""
    seconds: dict[str, float] = {}
    with _setting(_seconds, seconds), unshown_step("total"):
        yield seconds


@contextmanager
def unshown_step(name: str) -> Iterator[None]:
    """A step that is only timed, for a library that draws bars of its own."""
    seconds = _seconds.get()
    started = time.perf_counter()
    yield
    if seconds is not None:
        seconds[name] = round(seconds.get(name, 0.0) + time.perf_counter() - started, 2)


@contextmanager
def step(name: str, total: int | None = None) -> Iterator[Advance]:
    """Run a step of `total` units of work; call what this yields with each amount finished."""
    display = _display.get() or _no_display
    with unshown_step(name), display(name, total) as advance:
        yield advance
