"""Paths that the provider can read on Windows, whatever their script.

It narrows a path to the ANSI code page, and aborts the process at a character that is not in it. On a Snapdragon it
then widens the bytes one by one to map a binary, which is right only for ASCII. The current folder belongs to the whole
process, so only the worker can do with relative paths.
"""

import contextlib
import ctypes
import shutil
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inlay.errors import InputError
from inlay.files import scratch_folder

_LONGEST_PATH = 32_768
_WITHOUT_MAPPING = {"disable_file_mapped_weights": "1"}


@dataclass(frozen=True)
class ReadableFolder:
    path: Path
    # The provider must be given these options to read from it.
    provider_options: dict[str, str] = field(default_factory=dict)


def short_name(folder: Path) -> Path:
    """The folder by its 8.3 names, which are in ASCII, if it needs them and its volume keeps them."""
    if sys.platform == "win32" and not str(folder).isascii():
        name = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if ctypes.windll.kernel32.GetShortPathNameW(str(folder), name, _LONGEST_PATH):
            return Path(name.value)
    return folder


def can_be_narrowed(path: Path) -> bool:
    if sys.platform == "win32":
        try:
            str(path).encode("mbcs")
        except UnicodeEncodeError:
            return False
    return True


@contextlib.contextmanager
def readable(folder: Path, files: Collection[str]) -> Iterator[ReadableFolder]:
    """A place where the provider can open these files of the folder, until the block ends. Their names are ASCII."""
    short = short_name(folder)
    if sys.platform != "win32" or str(short).isascii():
        yield ReadableFolder(short)
        return
    if can_be_narrowed(short):
        yield ReadableFolder(short, _WITHOUT_MAPPING)
        return

    with scratch_folder() as scratch:
        copies = short_name(scratch)
        if not can_be_narrowed(copies):
            raise InputError(
                f"Qualcomm's provider can read neither {folder} nor the temporary folder, because of their names.",
                "move it, or set TMP, to a folder whose path has only English letters",
            )
        for name in files:
            (copies / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copies / name)
        # A copy that was mapped could not be removed.
        yield ReadableFolder(copies, _WITHOUT_MAPPING)
