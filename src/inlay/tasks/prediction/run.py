"""`inlay run --input`, for photos and text."""

import dataclasses
import time
import warnings

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.results import Place, PredictionResult
from inlay.tasks.prediction.items import read_items
from inlay.tasks.prediction.task import PredictionTask
from inlay.tasks.tensors.inputs import RangeWarning
from inlay.tasks.tools import RunOptions


def run_items(task: PredictionTask, loader: Loader, place: Place, options: RunOptions) -> PredictionResult:
    if options.output or options.graph:
        raise InputError("--output and --graph are for arrays.", "leave them out; `--json > FILE` saves the results")
    items = read_items(task, options.input)
    results = []
    recording = warnings.catch_warnings(record=True, action="always", category=RangeWarning)
    with (
        options.open_session() as session,
        progress.step("run", len(items.sources)) as advance,
        recording as caught,
    ):
        started = time.perf_counter()
        for source in items.sources:
            results.append(
                {"input": items.name_of(source), **session.predict(source, **dataclasses.asdict(options.item))}
            )
            advance(1)
    notes = [*items.notes, *(str(each.message) for each in caught or () if each.category is RangeWarning)]
    if cut := [each for each in results if each.get("truncated")]:
        notes.append(f"{len(cut):,} of the texts had to be cut, to {cut[0]['tokens']:,} tokens.")
    seconds = round(time.perf_counter() - started, 2)
    return PredictionResult(place, loader.describe(place), task.name, tuple(results), seconds, tuple(notes))
