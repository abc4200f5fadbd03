"""`inlay run --input`, for photos and text."""

import dataclasses
import time
from typing import Any

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InlayError, InputError
from inlay.results import Place, RunResult
from inlay.task_results import Failure, ItemResults
from inlay.tasklib.modalities.reader import ItemReader
from inlay.tasklib.prediction.pictures import Pictures
from inlay.tasklib.tools import RunOptions


def run_items(reader: ItemReader[Any, Any], loader: Loader, place: Place, options: RunOptions) -> RunResult:
    """An item that fails is named, and takes no other's result with it."""
    if options.output or options.graph:
        raise InputError("--output and --graph are for arrays.", "leave them out; `--json > FILE` saves the results")
    items = reader.read(options.input)
    pictures = None
    if options.draw:
        pictures = Pictures(options.draw, options.input, [items.name_of(source) for source in items.sources])
    results = []
    errors: list[tuple[str, InlayError]] = []
    with options.open_session() as session, progress.step("run", len(items.sources)) as advance:
        started = time.perf_counter()
        for source in items.sources:
            name = items.name_of(source)
            try:
                results.append({"input": name, **session.predict(source, **dataclasses.asdict(options.item))})
            except InlayError as error:
                errors.append((name, error))
            else:
                if pictures:
                    pictures.add(name, source, results[-1])
            advance(1)
        seconds = round(time.perf_counter() - started, 2)
        notes = [*items.notes, *session.clipping]
    if not results:
        raise errors[0][1]
    cut = [result for result in results if result.get("truncated")]
    if cut:
        notes.append(f"{len(cut):,} of the texts had to be cut, to {cut[0]['tokens']:,} tokens.")
    failures = tuple(Failure.of(name, error) for name, error in errors)
    details = ItemResults(
        loader.manifest.task.name, tuple(results), failures, pictures=str(options.draw) if pictures else None
    )
    return RunResult(place, loader.describe(place), seconds, tuple(notes), details=details)
