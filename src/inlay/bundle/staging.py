"""A bundle is whole or absent: it is built beside its destination, and then swapped in."""

import contextlib
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from inlay.bundle.turns import beside, turn_to_write
from inlay.errors import InputError, explain_os_errors

OTHER_OUTPUT = "choose a new or empty folder with -o"
_RENAME_ATTEMPTS = 10


@contextlib.contextmanager
def staged(output: Path, check_replaceable: Callable[[Path], None], *, in_place: bool = False) -> Iterator[Path]:
    """Yield an empty folder that replaces `output` if the block ends well. If not, `output` stays as it was.

    `check_replaceable` raises if that would lose anything. It is asked first, and again just before the swap. A command
    that works `in_place` starts from whatever another one leaves there, so it can wait for a build.
    """
    with explain_os_errors(output):
        destination = output.expanduser().resolve()
        check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        new = beside(destination, "new")
        old = beside(destination, "old")

        def refuse_a_second_writer() -> None:
            if new.exists() and not in_place:
                raise InputError(f"another build is writing {destination}.", "wait for it, or choose another -o")

        with turn_to_write(destination, refuse_a_second_writer):
            # A build that was killed outright may have left its folders behind.
            _settle(destination, new, old)
            try:
                new.mkdir()
                yield new
                _flush(new)
                check_replaceable(destination)
                if destination.exists():
                    _move_aside(destination, old)
                _rename(new, destination)
            finally:
                _settle(destination, new, old)


def require_space(folder: Path, needed: int, called: Path, next_step: str) -> None:
    """Refuse to start work for which the disk of `folder` has no room. The user knows that place as `called`."""
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"the disk that holds {called} is too full: about {_size(needed)} are needed there, "
            f"which is {_size(needed - free)} more than it has free.",
            next_step,
        )


def _size(count: int) -> str:
    """A number of bytes, rounded up, in a unit that does not make it 0."""
    if count >= 1e7:
        return f"{math.ceil(count / 1e6):,} MB"
    return f"{math.ceil(count / 1e3):,} kB"


def _settle(destination: Path, new: Path, old: Path) -> None:
    """From any point of a build or a swap, leave one whole bundle or none."""
    if old.exists() and not destination.exists():
        _rename(old, destination)
    shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Write every file through to the disk, as some file systems report a full one only then."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _move_aside(destination: Path, old: Path) -> None:
    try:
        _rename(destination, old)
    except PermissionError:
        if sys.platform == "win32":
            raise InputError(
                f"Windows cannot replace {destination}, most likely as a program has one of its files open.",
                "stop `inlay serve`, close any session or window that uses the folder, and run the command again",
            ) from None
        raise


def _rename(source: Path, destination: Path) -> None:
    """Rename, trying again for a while: on Windows a virus scanner holds new files open for a moment."""
    for _ in range(_RENAME_ATTEMPTS - 1):
        with contextlib.suppress(PermissionError):
            source.rename(destination)
            return
        time.sleep(0.1)
    source.rename(destination)
