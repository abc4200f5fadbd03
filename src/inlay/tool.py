"""Run another project's tool in a child process, where it can print and crash as it likes."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from inlay.errors import VendorError
from inlay.logs import vendor_log

_TIMEOUT_SECONDS = 1800
# On Windows, a process that crashes ends with its exception's code, which has this bit.
_EXCEPTION_BIT = 0x8000_0000


def run_module(tool: str, module: str, arguments: Sequence[object], folder: Path) -> str:
    """Run `python -m module` in `folder`, and return what it printed, which also goes to the log."""
    with started_module(tool, module, arguments, folder) as wait:
        return wait()


@contextlib.contextmanager
def started_module(tool: str, module: str, arguments: Sequence[object], folder: Path) -> Iterator[Callable[[], str]]:
    """As `run_module`, beside the caller's work. It yields the call that waits, and the tool ends with the block."""
    command = [sys.executable, "-P", "-X", "utf8", "-m", module]
    command += [str(argument) for argument in arguments]
    # A pipe would fill up while nobody reads it, and the tool would stop there.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )

        def wait() -> str:
            try:
                status = process.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                raise VendorError(
                    f"{tool} did not finish in {_TIMEOUT_SECONDS // 60} minutes.", "try a smaller model"
                ) from None
            output.seek(0)
            return _printed(tool, status, output.read())

        try:
            yield wait
        finally:
            process.kill()
            process.wait()


def _printed(tool: str, status: int, output: bytes) -> str:
    """What a tool that has ended printed, or else the error that it ended with."""
    next_step = f"see its output in {vendor_log()}"
    with vendor_log().open("ab") as log:
        log.write(output)
    printed = output.decode(errors="replace")
    if status < 0 or status & _EXCEPTION_BIT:
        raise VendorError(f"{tool} {crash(status)}.", next_step)
    if status:
        message = _last_error(printed) or f"exit status {status}"
        raise VendorError(f"{tool} failed: {message}", next_step)
    return printed


def _last_error(printed: str) -> str:
    """The text from the last line that names an exception to the end, or else the last line, as one short line."""
    lines = printed.strip().splitlines()
    start = -1
    for index, line in enumerate(lines):
        if re.match(r"[\w.]*Error\b", line):
            start = index
    words = " ".join(lines[start:]).split()
    return " ".join(words)[:400]


def crash(status: int) -> str:
    """How a process with this exit status ended, in words that follow its name."""
    if status == -9:
        return "was killed, most likely for lack of memory"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    if status & _EXCEPTION_BIT:
        return f"crashed (exception 0x{status:08X})"
    return f"crashed (exit status {status})"
