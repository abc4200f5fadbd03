"""`inlay run`, for recordings."""

import contextlib
import time

from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.files import written_whole
from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.results import Failure, Place, TranscriptResult
from inlay.tasklib.modalities.sound.reader import Recordings, find_recordings
from inlay.tasklib.tools import RunOptions
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.subtitles import FORMATS


def run_recordings(loader: Loader, place: Place, options: RunOptions) -> TranscriptResult:
    settings_of(loader.bundle).tokens.checked_language(options.language)
    found = find_recordings(options.input)
    output = options.output
    kind = output.suffix.lower().removeprefix(".") if output else "txt"
    if options.graph:
        raise InputError("--graph is for arrays.", "leave it out")
    if kind not in FORMATS:
        raise InputError(f"a transcript cannot be written as {output}.", "end the name in .srt, .vtt, .txt or .json")
    if output and len(found.sources) > 1:
        raise InputError("--output takes one recording.", "run each by itself, or use --json for them all")
    recordings, failures = _read_through(found, options.item.track)

    results = []
    notes = list(found.notes)
    writing = written_whole(output, options.input) if output else contextlib.nullcontext()
    with writing as draft, options.open_session() as session:
        started = time.perf_counter()
        indent = "  " if len(found.sources) > 1 else ""
        for name, recording in recordings.items():
            if indent:
                options.show_line(f"{name}:")
            transcription = session.transcribe(recording, language=options.language)
            for segment in transcription:
                options.show_line(indent + segment["text"].strip())
            results.append({"input": name, **transcription.result})
            if loops := results[-1]["repeated_at"]:
                notes.append(
                    f"The model repeated itself in {name}, first before {loops[0]:g} s; words may be lost there."
                )
            elif not results[-1]["text"]:
                notes.append(f"No speech was heard in {name}.")
        if draft:
            draft.write_bytes(FORMATS[kind](results[0]).encode())
    seconds = round(time.perf_counter() - started, 2)
    task = loader.manifest.task.name
    written = str(output) if output else None
    return TranscriptResult(
        place, loader.describe(place), task, tuple(results), seconds, tuple(notes), written, failures=failures
    )


def _read_through(found: Recordings, track: int | None) -> tuple[dict[str, Recording], tuple[Failure, ...]]:
    """The recordings, by name. One that cannot be read takes no other's result with it."""
    recordings = {}
    errors = {}
    for file in found.sources:
        try:
            recordings[found.name_of(file)] = Recording(file, RATE, track)
        except InputError as error:
            errors[found.name_of(file)] = error
    if not recordings:
        raise next(iter(errors.values()))
    return recordings, tuple(Failure.of(name, error) for name, error in errors.items())
