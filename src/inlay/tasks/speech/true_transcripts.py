"""What was really said in the user's recordings, from a listing or from a text file for each."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from inlay.errors import InputError, explain_os_errors
from inlay.files import read_text
from inlay.load.media.audio import is_recording
from inlay.tasklib.modalities.sound.reader import Recordings

_LINE = "write a file's name, a tab and its transcript on each line"


def true_transcripts(recordings: Recordings, listing: Path | None) -> dict[Path, str]:
    """Read the `listing`, or else the listings among the recordings and any .txt file of a recording's name."""
    if listing:
        return _listed(listing.expanduser(), _RecordingIndex(recordings.folder, recordings.sources))
    truths = {}
    for file in recordings.sources:
        text_file = file.with_suffix(".txt")
        if text_file.is_file():
            truths[file] = read_text(text_file)
    files_under: dict[Path, list[Path]] = {own.parent: [] for own in recordings.listings}
    for file in recordings.sources:
        for folder in file.parents:
            if folder in files_under:
                files_under[folder].append(file)
    # A folder's own listing comes after that of a folder above it, and so has the last word.
    for own in sorted(recordings.listings, key=lambda path: len(path.parts)):
        files = files_under[own.parent]
        if len(recordings.sources) == 1:
            # The listing beside a single recording may be for its neighbours alone.
            with explain_os_errors(own.parent):
                neighbours = [path for path in own.parent.iterdir() if is_recording(path)]
            files = list({*files, *neighbours})
        if files:
            truths |= _listed(own, _RecordingIndex(own.parent, files))
    return {file: truths[file] for file in recordings.sources if file in truths}


class _RecordingIndex:
    """Finds recordings by their path from a folder, or else by any end of their whole path, in any case.

    The suffix is optional.
    """

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.folder = folder
        self._by_path: dict[str, list[Path]] = {}
        self._by_end: dict[str, list[Path]] = {}
        root = folder.resolve()
        for file in files:
            relative = file.relative_to(folder)
            for path in {relative, relative.with_suffix("")}:
                self._by_path.setdefault(_key(path.as_posix()), []).append(file)
                parts = (root / path).parts
                for start in range(len(parts)):
                    ending = _key(Path(*parts[start:]).as_posix()).casefold()
                    self._by_end.setdefault(ending, []).append(file)

    def find(self, name: str) -> list[Path]:
        key = _key(name)
        if key in self._by_path:
            return self._by_path[key]
        return self._by_end.get(key.casefold(), [])


def _key(name: str) -> str:
    """macOS may spell an accent in a file's name apart from its letter, and Windows has its own slash."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).as_posix()


def _listed(listing: Path, names: _RecordingIndex) -> dict[Path, str]:
    found: dict[Path, str] = {}
    line_of: dict[Path, int] = {}
    for number, name, text in _lines(listing):
        files = names.find(name)
        where = f"line {number} of {listing}"
        if files and "\t" in text:
            # A speaker's name or a duration would be scored as words.
            raise InputError(f"{where} has more than two columns.", _LINE)
        for file in files:
            if file.parent != files[0].parent:
                one = files[0].relative_to(names.folder).as_posix()
                other = file.relative_to(names.folder).as_posix()
                raise InputError(f'"{name}" in {where} may be {one} or {other}.', "write its folder before the name")
            if found.get(file, text) != text:
                raise InputError(
                    f"{where} gives {file.name} another transcript than line {line_of[file]} does.",
                    "keep one of them; if they are for two folders, write the folder before each name",
                )
            found[file] = text
            line_of[file] = number
    if not found:
        raise InputError(f"no line of {listing} starts with the name of one of the recordings.", _LINE)
    if len(found) > 1 and not any(found.values()):
        raise InputError(f"{listing} has names, and no transcripts.", _LINE)
    return found


def _lines(listing: Path) -> Iterator[tuple[int, str, str]]:
    """Each line's number, name and transcript. A tab parts the two, or else a space."""
    for number, line in enumerate(read_text(listing).split("\n"), start=1):
        line = line.lstrip("\ufeff \t")
        if line:
            separator = "\t" if "\t" in line else " "
            name, _, text = line.partition(separator)
            yield number, name.strip().strip('"'), text.strip()
