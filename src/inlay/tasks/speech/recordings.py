"""The user's recordings, in a file or a folder."""

from dataclasses import dataclass
from pathlib import Path

from inlay.errors import InputError, explain_os_errors
from inlay.load.media.audio import is_recording
from inlay.load.samples.sample_files import files_under, listed

MAX_RECORDINGS = 100_000
TRANSCRIPTS = "transcripts.tsv"


@dataclass(frozen=True)
class Recordings:
    name: str
    folder: Path  # from which they are named
    files: list[Path]
    listings: list[Path]  # of true transcripts, among the recordings
    notes: list[str]

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()


def find_recordings(place: str | Path) -> Recordings:
    """One file of any name, or those in a folder that have a recording's suffix."""
    path = Path(place).expanduser()
    with explain_os_errors(path):
        if not path.is_dir():
            path.stat()
            beside = path.with_name(TRANSCRIPTS)
            return Recordings(path.name, path.parent, [path], [beside] if beside.is_file() else [], [])
        files = files_under(path)
    found = list(filter(is_recording, files))
    if not 1 <= len(found) <= MAX_RECORDINGS:
        raise InputError(f"{path} holds {len(found):,} recordings.", f"give from 1 to {MAX_RECORDINGS:,}")
    listings = [file for file in files if file.name.lower() == TRANSCRIPTS]
    known = {*found, *listings, *(file.with_suffix(".txt") for file in found)}
    others = [file.relative_to(path).as_posix() for file in files if file not in known]
    notes = [f"Left out of {path.name}, as no recordings: {listed(others)}."] if others else []
    return Recordings(path.name, path, found, listings, notes)
