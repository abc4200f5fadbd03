"""The files in a folder of samples."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_INPUT_LIST = re.compile(r".*(input|raw)_?list.*\.txt")
_MOST_LISTED = 5


def files_under(folder: Path) -> list[Path]:
    """The files, through links too, with 2 before 10. Hidden ones, such as those that macOS adds, are left out."""
    files: list[Path] = []
    visited = {folder.resolve()}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        # Of several names for one folder, the first in the alphabet is kept.
        names_by_place = {}
        for name in sorted(subfolders, reverse=True):
            if not _is_hidden(name):
                names_by_place[Path(parent, name).resolve()] = name
        # The walk goes on into the folders that are left in this list.
        subfolders.clear()
        for place, name in names_by_place.items():
            if place not in visited:
                visited.add(place)
                subfolders.append(name)
        for name in names:
            if not _is_hidden(name):
                files.append(Path(parent, name))
    return sorted(files, key=_natural_order)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz", ".raw", ".pb") or is_input_list(path)


def is_input_list(path: Path) -> bool:
    return bool(_INPUT_LIST.fullmatch(path.name))


def listed(names: Iterable[str]) -> str:
    """The first few names in quotes, and how many others there are."""
    unique = list(dict.fromkeys(names))
    text = ", ".join(f'"{name}"' for name in unique[:_MOST_LISTED])
    if len(unique) > _MOST_LISTED:
        text += f" and {len(unique) - _MOST_LISTED:,} more"
    return text


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def _natural_order(path: Path) -> list[tuple[int, str]]:
    key = []
    for part in re.split(r"(\d+)", path.as_posix()):
        if part.isdecimal():
            key.append((int(part), ""))
        else:
            key.append((0, part))
    return key
