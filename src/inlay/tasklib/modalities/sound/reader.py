"""The user's recordings, in a file or a folder."""

from dataclasses import dataclass
from pathlib import Path

from inlay.errors import explain_os_errors
from inlay.load.media.audio import is_recording
from inlay.load.samples.sample_files import files_under, listed
from inlay.tasklib.modalities.reader import FileItems, check_item_count

TRANSCRIPTS = "transcripts.tsv"


@dataclass(frozen=True, kw_only=True)
class Recordings(FileItems):
    # These files lie among the recordings, and list their true transcripts.
    listings: list[Path]


def find_recordings(place: str | Path) -> Recordings:
    """One file of any name, or those in a folder that have a recording's suffix."""
    path = Path(place).expanduser()
    with explain_os_errors(path):
        if not path.is_dir():
            return _one_recording(path)
        files = files_under(path)
    recordings = [file for file in files if is_recording(file)]
    check_item_count(path, len(recordings), "recordings")
    listings = [file for file in files if file.name.lower() == TRANSCRIPTS]

    known = {*recordings, *listings}
    for recording in recordings:
        known.add(recording.with_suffix(".txt"))
    others = []
    for file in files:
        if file not in known:
            others.append(file.relative_to(path).as_posix())
    notes = []
    if others:
        notes.append(f"Left out of {path.name}, as no recordings: {listed(others)}.")
    return Recordings(path.name, recordings, notes, folder=path, listings=listings)


def _one_recording(path: Path) -> Recordings:
    path.stat()  # This raises if the file is not there.
    listings = []
    beside = path.with_name(TRANSCRIPTS)
    if beside.is_file():
        listings.append(beside)
    return Recordings(path.name, [path], folder=path.parent, listings=listings)
