"""Generate from a loaded decoder, for any number of threads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.models.tokenizer import Tokenizer
from inlay.tasks.task import Runner, SessionScope, Task
from inlay.tasks.text_generation.cache_pool import CachePool
from inlay.tasks.text_generation.conversation import Conversation
from inlay.tasks.text_generation.generation import Answer, Generation, Lease
from inlay.tasks.text_generation.kv_cache import CacheLayout
from inlay.tasks.text_generation.prompts import Prompt, encode_prompt
from inlay.tasks.text_generation.sampling import Sampling
from inlay.tasks.text_generation.sequence import Graphs, StaticModel, TokenSequence
from inlay.tasks.text_generation.settings import PREPARE, WINDOW_HEAD, DecoderSettings, settings_of


def static_model(settings: DecoderSettings, loaded: Loaded) -> StaticModel:
    graphs = {name: component.stages[0] for name, component in loaded.components.items()}
    return StaticModel(
        prepare=graphs[PREPARE],
        contexts={
            length: Graphs([graphs[name] for name in names.prefill], [graphs[name] for name in names.decode])
            for length, names in sorted(settings.contexts.items())
        },
        prefill_length=settings.prefill_length,
        cache=CacheLayout(
            settings.layers, settings.kv_heads, settings.head_size, settings.cache_dtype, settings.keys_are_columns
        ),
        head=graphs.get(WINDOW_HEAD),
    )


class TextRunner(Runner):
    def __init__(self, task: Task, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None:
        super().__init__(task)
        self._settings = settings_of(bundle)
        self._scope = scope
        self._model = replace(static_model(self._settings, loaded), guard=scope.step)
        self._tokenizer = Tokenizer(bundle.folder)
        self._caches = CachePool(self._model)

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
        lease: Callable[[Sequence[int]], Lease],
        on_end: Callable[[Answer], None] | None = None,
    ) -> Generation:
        with self._scope.step:
            options = dict(options)
            power = self._scope.powered(options.pop("power", None), options.pop("rpc_latency", None))
            sampling = Sampling(**options)
            tokens = encode_prompt(prompt, self._tokenizer, self._settings.context_length)
            end_tokens = frozenset(self._settings.end_tokens)
            return Generation(_under(power, lease(tokens)), self._tokenizer, tokens, end_tokens, sampling, on_end)


@contextlib.contextmanager
def _under(power: AbstractContextManager[object], lease: Lease) -> Iterator[TokenSequence]:
    with power, lease as sequence:
        yield sequence
