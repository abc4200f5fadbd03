"""The process around a command: its streams and its exit status."""

import contextlib
import faulthandler
import functools
import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn, TextIO

from inlay import progress
from inlay.cli import interrupts
from inlay.errors import InlayError, VendorError, explain_os_errors
from inlay.logs import vendor_log

_INTERNAL_ERROR = 70


def use_utf8_on_windows() -> None:
    """A stream that is redirected would otherwise be in the ANSI code page, which holds only one script."""
    if sys.platform != "win32" or os.environ.get("PYTHONIOENCODING"):
        return
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


@contextlib.contextmanager
def working(*, as_json: bool, uses_vendor: bool = True) -> Iterator[None]:
    """Run a command's body, with progress shown, and with any failure as one message and an exit status."""
    try:
        with _interrupts_before_errors(), explain_os_errors("the output"):
            from inlay.report.bars import StepDisplay

            if uses_vendor:
                _divert_native_output()
            with progress.shown_on(StepDisplay()):
                yield
            sys.stdout.flush()
    except InlayError as error:
        _fail(error.cause, error.next_step, error.exit_status, as_json)
    except KeyboardInterrupt as stop:
        status = 128 + signal.SIGINT
        if isinstance(stop, interrupts.Terminated):
            status = stop.exit_status
        _fail("interrupted; nothing was left half written.", "run the command again", status, as_json)
    except MemoryError:
        _fail("the machine ran out of memory.", "close other programs, or choose a smaller model", 2, as_json)
    except BrokenPipeError:  # The reader has all that it wants, as with `| head`.
        os._exit(141)
    except Exception as error:
        with contextlib.suppress(OSError), vendor_log().open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
        cause = f"Inlay has a fault of its own: {type(error).__name__}: {error}"
        _fail(cause, f"please report it, with the log {vendor_log()}", _INTERNAL_ERROR, as_json)


@contextlib.contextmanager
def _interrupts_before_errors() -> Iterator[None]:
    """A failure that comes with an interrupt is taken to be its doing."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VendorError):
            interrupts.wait_for_delivery()
        interrupts.raise_if_received()
        raise


def _fail(cause: str, next_step: str, status: int, as_json: bool) -> NoReturn:
    from inlay.report.documents import to_json
    from inlay.report.terminal import printable

    with contextlib.suppress(OSError):
        print(f"error: {printable(cause)}\nnext:  {printable(next_step)}", file=sys.stderr, flush=True)
        if as_json:
            print(to_json({"error": cause, "next": next_step, "exit_status": status}), flush=True)
    raise SystemExit(status)


@functools.cache
def _divert_native_output() -> None:
    """Vendor libraries write to descriptors 1 and 2, even at exit. Those become the log, and Python keeps copies."""

    def copy(stream: TextIO) -> TextIO:
        stream.flush()
        return os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace", buffering=1)

    sys.stdout = copy(sys.stdout)
    sys.stderr = copy(sys.stderr)
    with vendor_log().open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(file=2)
