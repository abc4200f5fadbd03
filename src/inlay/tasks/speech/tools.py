"""The commands, for a speech model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from inlay.backends.handover import TrialInputs
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Estimates, Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Verification
from inlay.errors import InputError
from inlay.load.models.pretrained import Pretrained, find_pretrained
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.models.whisper.features import RATE, features
from inlay.models.whisper.interface import DECODER, ENCODER, FEATURES, POSITION, TOKEN
from inlay.program import Program
from inlay.results import NetworkBenchResult, NetworkBuildResult, NetworkVerifyResult, Place, SpeechEstimate, TaskScore
from inlay.tasklib.generation.state_buffers import States
from inlay.tasklib.task import Task
from inlay.tasklib.tools import RunOptions, Sealed, TaskTools, VerifyOptions
from inlay.tasks.speech.calibration import speech_windows
from inlay.tasks.speech.program import speech_program
from inlay.tasks.speech.run import run_recordings
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.usage import usage_notes
from inlay.tasks.speech.verify import verify_speech
from inlay.tasks.speech.word_errors import METRIC

# Of steady speech: about 150 words a minute, with their punctuation and times. A window that ends in a pause of its
# last third holds five sixths of its length on average.
_TOKENS_A_SECOND = 4
_FILLED = 5 / 6


class SpeechTools(TaskTools):
    no_check = "the graphs of a speech model are Inlay's own, and `inlay build` says where their nodes run"
    opened_by = "inlay.Session"
    timed_runs = 10

    def __init__(self, task: Task) -> None:
        self._task = task

    def find(self, recipe: Recipe) -> Sequence[Pretrained] | None:
        if recipe.task != self._task.name:
            return None
        if len(recipe.model) > 1:
            raise InputError(f"a bundle for {self._task.name} holds one model.", "build each by itself")
        model = find_pretrained(recipe.model[0], recipe.revision_of(0))
        if model is None or not model.is_whisper:
            raise InputError(
                f"{recipe.model[0]} is not a Whisper checkpoint.",
                "name one, such as openai/whisper-base, or leave out --task",
            )
        return [model]

    def program(self, found: Sequence[Pretrained], recipe: Recipe, toolchain: Toolchain) -> Program:
        return speech_program(found[0], recipe, toolchain)

    def build_result(self, sealed: Sealed) -> NetworkBuildResult:
        result: NetworkBuildResult = super().build_result(sealed)
        return replace(result, task=TaskScore(self._task.name, METRIC, sealed.manifest.judgement.value))

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
        return verify_speech(loader, place, options)

    def usage_notes(self, bundle: Bundle) -> list[str]:
        return usage_notes(settings_of(bundle))

    def read_sample(self, bundle: Bundle, path: Path) -> dict[str, Sample]:
        settings = settings_of(bundle)
        sound = speech_windows([path], settings.window, str(path))[0]
        return {ENCODER: {FEATURES: features(sound, settings.mel_bins, settings.window)}}

    def trials(self, bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
        settings = settings_of(bundle)
        seconds = np.arange(settings.window) / RATE
        hum = np.sin(2 * np.pi * seconds) * np.sign(np.sin(2 * np.pi * 140 * seconds)) / 10  # with a voice's overtones
        heard = given.get(ENCODER) or {FEATURES: features(hum.astype(np.float32), settings.mel_bins, settings.window)}
        first = {TOKEN: np.array([[settings.tokens.start]], np.int32), POSITION: np.zeros((1, 1), np.int32)}
        return [
            TrialInputs(
                [ENCODER, DECODER], {**heard, **first, **States(settings.caches, settings.context_length).tensors}
            )
        ]

    def cache_bytes(self, bundle: Bundle) -> int:
        return settings_of(bundle).cache_bytes

    def accuracy(self, result: NetworkVerifyResult) -> tuple[str, float | None]:
        return METRIC, result.task.value if result.task else None

    def run(self, loader: Loader, place: Place, options: RunOptions) -> object:
        return run_recordings(loader, place, options)

    def bench_result(self, bundle: Bundle, estimates: Estimates) -> NetworkBenchResult:
        result: NetworkBenchResult = super().bench_result(bundle, estimates)
        window, token = (estimates.components[name] for name in (ENCODER, DECODER))
        seconds = _FILLED * settings_of(bundle).window_seconds
        factor = None
        if window.ms is not None and token.ms is not None:
            factor = round((window.ms / seconds + _TOKENS_A_SECOND * token.ms) / 1000, 6)
        return replace(result, speech=SpeechEstimate(window.cycles, token.cycles, seconds, _TOKENS_A_SECOND, factor))
