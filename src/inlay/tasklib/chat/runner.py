"""Generate from a loaded decoder, for any number of threads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from inlay.backends.loader import Loaded
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.graph.arrays import Floats
from inlay.models.predictions import read_predictions
from inlay.models.tokenizer import Tokenizer
from inlay.models.vision.layout import ENCODER, PIXELS, ROWS
from inlay.tasklib.chat.answers import Answer, Generation, Lease
from inlay.tasklib.chat.conversation import Conversation
from inlay.tasklib.chat.grammars import Grammars
from inlay.tasklib.chat.photo_prompts import PhotoPrompts
from inlay.tasklib.chat.prompts import Prompt, PromptEncoder
from inlay.tasklib.generation.cache_pool import CachePool
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.ngrams import NgramTable, build_ngram_table
from inlay.tasklib.generation.options import GenerationOptions
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.generation.spans import PromptItem
from inlay.tasklib.task import Runner, SessionScope, Task
from inlay.tasklib.verbs import Generates


def text_tools(bundle: Bundle, loaded: Loaded | None = None) -> tuple[PromptEncoder, Grammars]:
    """Without the `loaded` graphs, a prompt with photos can be made, and not read."""
    settings = settings_of(bundle)
    tokenizer = Tokenizer.from_bundle(bundle.folder, settings.vocab_size)

    def encode_tile(pixels: Floats) -> Floats:
        assert loaded is not None
        return loaded.components[ENCODER].run({PIXELS: pixels})[ROWS].squeeze(0)

    photos = None
    if settings.photos:
        photos = PhotoPrompts(tokenizer, settings.photos, encode_tile)
    encoder = PromptEncoder(tokenizer, settings.vocab_size, settings.context_length, settings.sampling, photos)
    return encoder, Grammars(tokenizer, settings.vocab_size, settings.end_tokens)


def built_in_ngrams(bundle: Bundle) -> NgramTable:
    """What drafts know of the model before an answer starts."""
    sequences, predictions = read_predictions(bundle.folder / layout.PREDICTIONS)
    return build_ngram_table(sequences, predictions)


class TextRunner(Runner, Generates):
    def __init__(self, task: Task, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None:
        self._settings = settings_of(bundle)
        self._scope = scope
        self._model = replace(static_model(self._settings, loaded), guard=scope.step)
        self._encoder, self._grammars = text_tools(bundle, loaded)
        self._caches = CachePool(self._model)
        self._ngrams = None
        if scope.drafts and self._model.draft_length:
            self._ngrams = built_in_ngrams(bundle)

    @classmethod
    def components(cls, bundle: Bundle, *, drafts: bool) -> list[str]:
        return settings_of(bundle).components_to_run(drafts=drafts)

    @classmethod
    def can_draft(cls, bundle: Bundle) -> bool:
        return settings_of(bundle).draft_length > 0

    @classmethod
    def check_request(cls, bundle: Bundle, prompt: Prompt | None, options: Mapping[str, Any]) -> None:
        bundle.check_files("host")
        encoder, _ = text_tools(bundle)
        if prompt is None:
            Sampling(**{name: value for name, value in options.items() if name in Sampling.model_fields})
        else:
            encoder.question(prompt, options)

    @property
    def sampling_defaults(self) -> GenerationOptions:
        return self._settings.sampling.options()

    @property
    def takes_photos(self) -> bool:
        return self._settings.photos is not None

    def generate(self, prompt: Prompt, options: Mapping[str, Any]) -> Generation:
        return self._start(prompt, options, self._caches.lease)

    def conversation(self, system: str | None) -> Conversation:
        with self._scope.step:
            return Conversation(self._start, TokenSequence(self._model), system)

    def close(self) -> None:
        self._caches.close()

    def _start(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        lease: Callable[[Sequence[PromptItem]], Lease],
        on_end: Callable[[Answer], None] | None = None,
    ) -> Generation:
        with self._scope.step:
            options = dict(options)
            power = self._scope.powered(options.pop("power", None), options.pop("rpc_latency", None))
            question = self._encoder.question(prompt, options)
            powered_lease = _under(power, lease(question.prompt))
            return Generation(powered_lease, self._grammars, question, on_end, self._ngrams)


@contextlib.contextmanager
def _under(power: AbstractContextManager[object], lease: Lease) -> Iterator[TokenSequence]:
    with power, lease as sequence:
        yield sequence
