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

_PATIENCE_SECONDS = 1800


def run_module(tool: str, module: str, arguments: Sequence[object], folder: Path) -> str:
    """Run `python -m module` in `folder`, and return what it printed, which also goes to the log."""
    with started_module(tool, module, arguments, folder) as wait:
        return wait()


@contextlib.contextmanager
def started_module(tool: str, module: str, arguments: Sequence[object], folder: Path) -> Iterator[Callable[[], str]]:
    """As `run_module`, beside the caller's work. It yields the call that waits, and the tool ends with the block."""
    command = [sys.executable, "-P", "-X", "utf8", "-m", module, *map(str, arguments)]
    # A pipe would fill up while nobody reads it, and the tool would stop there.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )

        def wait() -> str:
            try:
                status = process.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                raise VendorError(
                    f"{tool} did not finish in {_PATIENCE_SECONDS // 60} minutes.", "try a smaller model"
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
    if status < 0:
        raise VendorError(f"{tool} {crash(status)}.", next_step)
    if status:
        lines = printed.strip().splitlines() or [f"exit status {status}"]
        start = max((index for index, line in enumerate(lines) if re.match(r"[\w.]*Error\b", line)), default=-1)
        last = " ".join(" ".join(lines[start:]).split())[:400]
        raise VendorError(f"{tool} failed: {last}", next_step)
    return printed


def crash(status: int) -> str:
    if status == -9:
        return "was killed, most likely for lack of memory"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
