"""Run another project's tool in a child process, where it can print and crash as it likes."""

import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from inlay.errors import VendorError
from inlay.logs import vendor_log

_PATIENCE_SECONDS = 1800


def run_module(tool: str, module: str, arguments: Sequence[object], folder: Path) -> str:
    """Run `python -m module` in `folder`, and return what it printed, which also goes to the log."""
    command = (sys.executable, "-P", "-X", "utf8", "-m", module)
    next_step = f"see its output in {vendor_log()}"
    try:
        done = subprocess.run(
            [*command, *map(str, arguments)],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise VendorError(
            f"{tool} did not finish in {_PATIENCE_SECONDS // 60} minutes.", "try a smaller model"
        ) from None
    with vendor_log().open("ab") as log:
        log.write(done.stdout)
    printed = done.stdout.decode(errors="replace")
    if done.returncode < 0:
        raise VendorError(f"{tool} {crash(done.returncode)}.", next_step)
    if done.returncode:
        lines = printed.strip().splitlines() or [f"exit status {done.returncode}"]
        start = max((index for index, line in enumerate(lines) if re.match(r"[\w.]*Error\b", line)), default=-1)
        last = " ".join(" ".join(lines[start:]).split())[:400]
        raise VendorError(f"{tool} failed: {last}", next_step)
    return printed


def crash(status: int) -> str:
    if status == -9:
        return "was killed, most likely for lack of memory"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
