"""The commands, for a speech model."""

import functools
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from inlay.backends.handover import Handover, TaskExample, TaskGraph, TaskProgram, TrialInputs, WholeTask
from inlay.backends.loader import Loaded, Loader
from inlay.backends.toolchain import Estimates, Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.errors import InputError
from inlay.load.models.pretrained import Pretrained, find_pretrained
from inlay.load.recipe import Recipe
from inlay.models.whisper.features import features
from inlay.models.whisper.interface import DECODER, ENCODER, FEATURES, POSITION, TOKEN
from inlay.results import OnChip, Place, RunResult, SampleRun, Timing
from inlay.task_results import NetworkBuild, SpeechBench, SpeechEstimate, TaskScore
from inlay.tasklib.generation.state_buffers import States
from inlay.tasklib.networks.reporting import network_build, time_each_graph
from inlay.tasklib.program import Program
from inlay.tasklib.scores import Score, VerifyOptions
from inlay.tasklib.tools import (
    DescribesBuilds,
    DescribesCosts,
    HandsOver,
    RunOptions,
    RunsFiles,
    TaskTools,
    TimesItself,
)
from inlay.tasks.speech.calibration import speech_windows
from inlay.tasks.speech.hum import hum_in_syllables
from inlay.tasks.speech.in_graph import SAMPLES, write_encoding
from inlay.tasks.speech.program import speech_program
from inlay.tasks.speech.run import run_recordings
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.usage import usage_notes
from inlay.tasks.speech.verify import score_transcripts
from inlay.tasks.speech.word_errors import METRIC

# Of steady speech: about 150 words a minute, with their punctuation and times. A window that ends in a pause of its
# last third holds five sixths of its length on average.
_TOKENS_A_SECOND = 4
_FILLED = 5 / 6
_PROGRAM = "transcribe.py"


class SpeechTools(TaskTools, RunsFiles, DescribesBuilds, DescribesCosts, TimesItself, HandsOver):
    verify_options = ("input", "text")
    why_no_check = "the graphs of a speech model are Inlay's own, and `inlay build` says where their nodes run"
    timed_runs = 10

    def __init__(self, task_name: str) -> None:
        self._task_name = task_name

    def match(self, recipe: Recipe) -> Sequence[Pretrained] | None:
        if recipe.task != self._task_name:
            return None
        if len(recipe.model) > 1:
            raise InputError(f"a bundle for {self._task_name} holds one model.", "build each by itself")
        model = find_pretrained(recipe.model[0], recipe.revision_of(0))
        if model is None or not model.is_whisper:
            raise InputError(
                f"{recipe.model[0]} is not a Whisper checkpoint.",
                "name one, such as openai/whisper-base, or leave out --task",
            )
        return [model]

    def program(self, found: Sequence[Pretrained], recipe: Recipe, toolchain: Toolchain) -> Program:
        return speech_program(found[0], recipe, toolchain)

    def score(self, loader: Loader, place: Place, options: VerifyOptions) -> Score:
        return score_transcripts(loader, place, options)

    def run(self, loader: Loader, place: Place, options: RunOptions) -> RunResult:
        return run_recordings(loader, place, options)

    def build_details(self, manifest: Manifest, sample_run: SampleRun | None) -> NetworkBuild:
        return network_build(manifest, sample_run, TaskScore(self._task_name, METRIC, manifest.judgement.value))

    def bench_details(self, bundle: Bundle, estimates: Estimates, on_chip: OnChip | None) -> SpeechBench:
        window = estimates.components[ENCODER]
        token = estimates.components[DECODER]
        seconds = _FILLED * settings_of(bundle).window_seconds
        real_time_factor = None
        if on_chip:
            real_time_factor = _real_time_factor(on_chip, seconds)
        speech = SpeechEstimate(window.cycles, token.cycles, seconds, _TOKENS_A_SECOND, real_time_factor)
        return SpeechBench(window, estimates.components, speech)

    def headline_cycles(self, bundle: Bundle, estimates: Estimates) -> int | None:
        return estimates.components[ENCODER].cycles

    def state_bytes(self, bundle: Bundle) -> int:
        return settings_of(bundle).cache_bytes

    def time(self, bundle: Bundle, loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
        return time_each_graph(loaded, mode, runs)

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        settings = settings_of(bundle)
        if sample:
            sound = speech_windows([sample], settings.window, str(sample))[0]
        else:
            sound = hum_in_syllables(settings.window)

        def example() -> TaskExample:
            return TaskExample({SAMPLES: sound}, {FEATURES: features(sound, settings.mel_bins, settings.window)})

        def trials() -> list[TrialInputs]:
            inputs = {
                **example().encoded,
                TOKEN: np.array([[settings.tokens.start]], np.int32),
                POSITION: np.zeros((1, 1), np.int32),
                **States(settings.caches, settings.context_length).tensors,
            }
            return [TrialInputs([ENCODER, DECODER], inputs)]

        source = resources.files(__package__).joinpath("exported", _PROGRAM).read_bytes()
        task = WholeTask(
            [TaskGraph(ENCODER, functools.partial(write_encoding, settings), example)],
            TaskProgram(_PROGRAM, source, "RECORDING [--language CODE]", ["av", "tokenizers"]),
            ["A transcript cannot be one graph, as each token is chosen from those before it."],
        )
        return Handover("inlay.Session", usage_notes(settings), trials, is_users_sample=sample is not None, task=task)


def _real_time_factor(on_chip: OnChip, seconds_a_window: float) -> float | None:
    milliseconds = {}
    for graph in (on_chip, *on_chip.others):
        if graph.milliseconds:
            milliseconds[graph.of] = graph.milliseconds.value
    if ENCODER not in milliseconds or DECODER not in milliseconds:
        return None
    for_a_second = milliseconds[ENCODER] / seconds_a_window + _TOKENS_A_SECOND * milliseconds[DECODER]
    return round(for_a_second / 1000, 6)
