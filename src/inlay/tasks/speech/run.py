"""`inlay run`, for recordings."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.files import written_whole
from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.results import Place, RunResult
from inlay.task_results import Failure, Transcripts
from inlay.tasklib.modalities.sound.reader import Recordings, find_recordings
from inlay.tasklib.modalities.sound.subtitles import FORMATS
from inlay.tasklib.tools import RunOptions
from inlay.tasks.speech.settings import settings_of


def run_recordings(loader: Loader, place: Place, options: RunOptions) -> RunResult:
    settings_of(loader.bundle).tokens.checked_language(options.language)
    found = find_recordings(options.input)
    _check_options(options, found)
    recordings, failures = _read_through(found, options.item.track)

    output = options.output
    results = []
    warnings = list(found.notes)
    with contextlib.ExitStack() as stack:
        if output:
            file = stack.enter_context(written_whole(output, options.input))
        session = stack.enter_context(options.open_session())
        started = time.perf_counter()
        for name, recording in recordings.items():
            indent = ""
            if len(found.sources) > 1:
                options.show_line(f"{name}:")
                indent = "  "
            transcription = session.transcribe(recording, language=options.language)
            for segment in transcription:
                options.show_line(indent + segment["text"].strip())
            results.append({"input": name, **transcription.result})
            warnings += _warnings_on(results[-1])
        if output:
            file.write_bytes(FORMATS[_format_of(output)](results[0]).encode())
    seconds = round(time.perf_counter() - started, 2)

    details = Transcripts(loader.manifest.task.name, tuple(results), failures, str(output) if output else None)
    return RunResult(place, loader.describe(place), seconds, tuple(warnings), details=details)


def _format_of(output: Path) -> str:
    return output.suffix.lower().removeprefix(".")


def _check_options(options: RunOptions, found: Recordings) -> None:
    if options.graph:
        raise InputError("--graph is for arrays.", "leave it out")
    output = options.output
    if output is None:
        return
    if _format_of(output) not in FORMATS:
        raise InputError(f"a transcript cannot be written as {output}.", "end the name in .srt, .vtt, .txt or .json")
    if len(found.sources) > 1:
        raise InputError("--output takes one recording.", "run each by itself, or use --json for them all")


def _warnings_on(result: Mapping[str, Any]) -> list[str]:
    name = result["input"]
    if result["repeated_at"]:
        first = result["repeated_at"][0]
        return [f"The model repeated itself in {name}, first before {first:g} s; words may be lost there."]
    if not result["text"]:
        return [f"No speech was heard in {name}."]
    return []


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
