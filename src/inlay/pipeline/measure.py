"""`inlay bench` where a bundle can run: time it in each power mode."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NetworkGraph
from inlay.errors import InputError
from inlay.llm.sequence import StaticModel, TokenSequence
from inlay.load.samples import made_up_sample
from inlay.pipeline.bench import bench
from inlay.results import BenchResult, Latency, MeasuredResult, NetworkBenchResult, Timing
from inlay.runtime.loading import On, choose_place, load, what_runs
from inlay.runtime.network import LoadedNetwork
from inlay.runtime.power import MODES, Setting, checked_mode
from inlay.runtime.session import governor_of

_RUNS, _ANSWERS = 100, 3
_PROMPT_WINDOWS, _DECODED = 2, 32


def measure_or_estimate(
    folder: Path, on: On, modes: Sequence[str], runs: int | None
) -> MeasuredResult | BenchResult | NetworkBenchResult:
    bundle = Bundle.open(folder)
    place, modes = choose_place(bundle, on), list(map(checked_mode, modes))
    if on == "auto" and place != "device":
        if modes or runs:
            raise InputError(
                "with no device here, there is only an estimate.", "leave out --power and --runs, or add --on cpu"
            )
        return bench(folder)
    has_modes = place == "device" and bundle.manifest.backend == "npu"
    modes = modes or ([mode for mode in reversed(MODES) if mode != "default"] if has_modes else ["balanced"])
    loaded, timings = load(bundle, place, None), []
    governor, model = governor_of(loaded.sessions, Setting("balanced"), "balanced"), loaded.model
    runs = runs or (_ANSWERS if isinstance(model, StaticModel) else _RUNS)
    with progress.step("measure", len(modes)) as advance:
        for mode in modes:
            governor.begin(wish := Setting(mode))
            try:
                if isinstance(model, StaticModel):
                    timings.append(_time_answers(model, mode, runs))
                else:
                    timings += [_time_runs(model, graph, mode, runs) for graph in bundle.manifest.network.graphs]
            finally:
                governor.end(wish)
            advance(1)
    what = "The inputs are made up."
    if isinstance(model, StaticModel):
        what = "The prompt has {} tokens, and the percentiles are of the {} decoded after it.".format(*_lengths(model))
    caveat = "" if place == "device" else " These times say nothing about a device."
    return MeasuredResult(place, what_runs(bundle, place), runs, tuple(timings), what + caveat)


def _lengths(model: StaticModel) -> tuple[int, int]:
    prompt = min(_PROMPT_WINDOWS * model.prefill_length, model.context_length // 2)
    return prompt, min(_DECODED, model.context_length - prompt)


def _time_answers(model: StaticModel, mode: str, answers: int) -> Timing:
    """A step costs the same whatever its tokens are, and here no end token cuts an answer short."""
    (prompt, decoded), first_tokens, steps = _lengths(model), [], list[float]()
    warming = TokenSequence(model)
    next(warming.prefill([0])), warming.decode(0)
    for _ in range(answers):
        sequence, clock = TokenSequence(model), [time.perf_counter()]
        *_, logits = sequence.prefill([0] * prompt)
        for _ in range(decoded):
            token = int(logits[-1].argmax())
            clock.append(time.perf_counter())
            logits = sequence.decode(token)
        clock.append(time.perf_counter())
        first, *others = (end - start for start, end in itertools.pairwise(clock))
        first_tokens.append(first)
        steps += others
    return Timing(
        mode,
        None,
        _percentiles(steps),
        round(1000 * float(np.median(first_tokens)), 3),
        round(len(steps) / sum(steps), 2),
    )


def _time_runs(model: LoadedNetwork, graph: NetworkGraph, mode: str, runs: int) -> Timing:
    (sample,), clock = made_up_sample(graph.inputs), []
    for _ in range(runs + 1):  # The first warms up.
        model.run(sample, graph.name)
        clock.append(time.perf_counter())
    return Timing(mode, graph.name, _percentiles([end - start for start, end in itertools.pairwise(clock)]))


def _percentiles(seconds: Sequence[float]) -> Latency:
    return Latency(*(round(1000 * float(each), 3) for each in np.percentile(seconds, (50, 90, 99))))
