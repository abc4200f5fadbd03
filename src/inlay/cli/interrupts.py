"""Ctrl-C and the other signals that ask a command to stop.

Each is remembered as well as raised. An extension module, such as pydantic's or one made with pybind11, turns whatever
is raised inside it into an error of its own, which says nothing of the signal.
"""

import signal
import sys
import time
from typing import NoReturn

_DELIVERY_SECONDS = 1.0
_received: list[KeyboardInterrupt] = []


class Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so that both leave nothing half written."""

    exit_status = 128 + signal.SIGTERM


def install_handlers() -> None:
    sys.unraisablehook = _show_unraisable
    # A shell starts a background job with SIGINT ignored, so that Ctrl-C stops only the one in the foreground.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    if sys.platform == "win32":
        # No process can send another SIGTERM there. It asks it to stop with Ctrl-Break.
        signal.signal(signal.SIGBREAK, _stop)


def raise_if_received() -> None:
    if _received:
        raise _received[-1]


def wait_for_delivery() -> None:
    """Windows tells a console's processes of Ctrl-C one by one, so a tool can die of it before this one has heard."""
    if sys.platform == "win32":
        time.sleep(_DELIVERY_SECONDS)


def forget() -> None:
    """For a command that goes on after Ctrl-C, whose later errors are their own."""
    _received.clear()


def _stop(number: int, _frame: object) -> NoReturn:
    stop = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
    _received.append(stop)
    raise stop


def _show_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python prints the traceback of what an extension module drops, and an interrupt's helps nobody."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
