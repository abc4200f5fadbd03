"""Commands on one bundle take turns, in any number of threads and processes, so that none undoes another's work."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from inlay import progress
from inlay.errors import explain_os_errors

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


def beside(folder: Path, purpose: str) -> Path:
    """A hidden name next to the folder. Nothing inside it could outlast the swap of one bundle for another."""
    return folder.with_name(f".{folder.name}.inlay-{purpose}")


@contextlib.contextmanager
def turn_to_write(folder: Path, before_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Wait until no other command has the folder, whose path is resolved. `before_waiting` may raise instead."""
    path = beside(folder, "lock")
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if before_waiting:
            before_waiting()
        with progress.step(f"wait for another command on {folder.name}"):
            lock.acquire()
    try:
        yield
    finally:
        # The file goes while it is still locked, or it could go from under the next command's lock. Windows removes no
        # open file, and there the library does it.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()


@contextlib.contextmanager
def turn_to_read(folder: Path) -> Iterator[None]:
    """Like `turn_to_write`, but a bundle in a read-only place needs no turn, as no command could replace it."""
    with contextlib.ExitStack() as stack:
        with explain_os_errors(folder):
            try:
                stack.enter_context(turn_to_write(folder.resolve()))
            except OSError as error:
                if error.errno not in _READ_ONLY:
                    raise
        yield
