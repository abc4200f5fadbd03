"""The user's recordings, and their true transcripts where there are any."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from inlay.errors import InputError, explain_os_errors
from inlay.files import read_text
from inlay.load.audio import is_recording
from inlay.load.sample_files import files_under, listed

MAX_RECORDINGS = 100_000
TRANSCRIPTS = "transcripts.tsv"
_LINE = "write a file's name, a tab and its transcript on each line"


@dataclass(frozen=True)
class Recordings:
    name: str
    folder: Path  # from which they are named
    files: list[Path]
    notes: list[str]

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()


def find_recordings(place: str | Path) -> Recordings:
    """One file of any name, or those in a folder that have a recording's suffix."""
    path = Path(place).expanduser()
    with explain_os_errors(path):
        if not path.is_dir():
            path.stat()
            return Recordings(path.name, path.parent, [path], [])
        files = files_under(path)
    found = list(filter(is_recording, files))
    if not 1 <= len(found) <= MAX_RECORDINGS:
        raise InputError(f"{path} holds {len(found):,} recordings.", f"give from 1 to {MAX_RECORDINGS:,}")
    known = {*found, path / TRANSCRIPTS, *(file.with_suffix(".txt") for file in found)}
    others = [file.relative_to(path).as_posix() for file in files if file not in known]
    notes = [f"Left out of {path.name}, as no recordings: {listed(others)}."] if others else []
    return Recordings(path.name, path, found, notes)


def true_transcripts(recordings: Recordings, listing: Path | None) -> dict[Path, str]:
    """From the `listing`, or else from the one beside the recordings and from a .txt file of a recording's name."""
    if listing:
        if not (found := _listed(recordings, listing.expanduser())):
            raise InputError(f"no line of {listing} starts with the name of one of the recordings.", _LINE)
        return found
    beside = recordings.folder / TRANSCRIPTS
    own = {file: read_text(text) for file in recordings.files if (text := file.with_suffix(".txt")).is_file()}
    return own | (_listed(recordings, beside) if beside.is_file() else {})


def _listed(recordings: Recordings, listing: Path) -> dict[Path, str]:
    """A line is a name, with or without its folders and suffix, then a tab or else a space, and the transcript."""
    lines = (line.lstrip("\ufeff").strip(" ") for line in read_text(listing).split("\n"))
    parted = (line.partition("\t" if "\t" in line else " ") for line in lines if line.strip())
    texts = {PurePosixPath(name.strip(' "').replace("\\", "/")).as_posix(): text for name, _, text in parted}
    found = {}
    for file in recordings.files:
        whole = recordings.name_of(file)
        names: Sequence[str] = (whole, whole.removesuffix(file.suffix), file.name, file.stem)
        if name := next((name for name in names if name in texts), None):
            if "\t" in texts[name].strip():  # A speaker's name or a duration would be scored as words.
                raise InputError(f"the line of {name} in {listing} has more than two columns.", _LINE)
            found[file] = texts[name]
    return found
