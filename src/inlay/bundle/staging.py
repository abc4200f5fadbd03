"""A bundle is whole or absent: it is built beside its destination, and then swapped in."""

import contextlib
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from inlay.bundle.folder import Bundle, NewerFormatError
from inlay.bundle.layout import MANIFEST, is_bundles_name
from inlay.errors import InputError, explain_os_errors
from inlay.files import MAX_TEXT_BYTES

# What file managers leave in any folder that they show, and the draft of a manifest.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "._", f".{MANIFEST}.")
_RENAME_ATTEMPTS = 10


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `output` if the block ends well. If not, `output` stays as it was."""
    with explain_os_errors(output):
        destination = output.expanduser().resolve()
        _check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        new, old, lock = (destination.with_name(f".{destination.name}.inlay-{end}") for end in ("new", "old", "lock"))
        with _locked(lock, destination):
            _settle(destination, new, old)  # after a build that was killed outright
            try:
                new.mkdir()
                yield new
                _flush(new)
                _check_replaceable(destination)
                if destination.exists():
                    _rename(destination, old)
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
    """Rounded up, in a unit that does not make it 0."""
    return f"{math.ceil(count / 1e6):,} MB" if count >= 1e7 else f"{math.ceil(count / 1e3):,} kB"


def _own_files(folder: Path) -> set[str]:
    """The files that Inlay wrote there. A damaged manifest leaves its remains, and Inlay's own names, to tell by."""
    if not (folder / MANIFEST).is_file():
        return set()
    try:
        return {MANIFEST, *Bundle.open(folder).manifest.files}
    except NewerFormatError:
        raise
    except InputError:
        with (folder / MANIFEST).open("rb") as file:
            remains = file.read(MAX_TEXT_BYTES)
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        return {name for name in names if is_bundles_name(name) or f"{json.dumps(name)}: {{".encode() in remains}


def _check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    elsewhere = "choose a new or empty folder with -o"
    if not destination.is_dir():
        raise InputError(f"{destination} is a file, not a folder.", elsewhere)
    ours = _own_files(destination)
    ours |= {parent.as_posix() for name in ours for parent in Path(name).parents}
    for path in destination.rglob("*"):
        name = path.relative_to(destination).as_posix()
        if name not in ours and not path.name.startswith(_LITTER):
            raise InputError(
                f"{destination} holds {name}, which is not part of a bundle and would be lost.",
                f"move it away, or {elsewhere}",
            )
    if Path.cwd().is_relative_to(destination) or os.path.ismount(destination):
        raise InputError(
            f"{destination} is the current folder or a mount point, and a bundle's folder is replaced whole.",
            "run the command from outside it, or name a new folder inside it",
        )


@contextlib.contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another build is writing {destination}.", "wait for it, or choose another -o") from None
    try:
        with held:
            yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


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


def _rename(source: Path, destination: Path) -> None:
    """Rename, trying again for a while: on Windows a virus scanner holds new files open for a moment."""
    for _ in range(_RENAME_ATTEMPTS - 1):
        with contextlib.suppress(PermissionError):
            source.rename(destination)
            return
        time.sleep(0.1)
    source.rename(destination)
