"""Transcribe with a loaded bundle, for any number of threads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.load.media.audio import Recording
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper import interface
from inlay.models.whisper.features import RATE
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.task import Runner, SessionScope, Task
from inlay.tasklib.verbs import Predicts, Transcribes
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.transcription import Transcription


def loaded_model(bundle: Bundle, loaded: Loaded) -> SpeechModel:
    encoder = loaded.components[interface.ENCODER].run
    decoder = loaded.components[interface.DECODER].run
    return SpeechModel(settings_of(bundle), Tokenizer.from_bundle(bundle.folder), encoder, decoder, loaded.memory.zeros)


class SpeechRunner(Runner, Predicts, Transcribes):
    def __init__(self, task: Task, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None:
        self._scope = scope
        self._model = loaded_model(bundle, loaded)

    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        language = self._model.settings.tokens.checked_language(None)
        return Transcription(self._model, Recording(item, RATE, options.track), language).finish

    def transcribe(
        self,
        item: object,
        options: ItemOptions,
        language: str | None,
        prompt: str | None,
        power: str | None,
        rpc_latency: int | None,
    ) -> Transcription:
        with self._scope.step:
            powered = self._scope.powered(power, rpc_latency)
        language = self._model.settings.tokens.checked_language(language)
        prompt_tokens = self._model.prompt_tokens(prompt)
        recording = item if isinstance(item, Recording) else Recording(item, RATE, options.track)
        return Transcription(replace(self._model, guard=self._scope.step), recording, language, powered, prompt_tokens)
