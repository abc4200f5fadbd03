"""A chat that keeps its messages and its own cache from turn to turn."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

from inlay.errors import InputError
from inlay.tasks.text_generation.generation import Answer, Generation
from inlay.tasks.text_generation.options import GenerationOptions
from inlay.tasks.text_generation.sequence import TokenSequence


class Conversation:
    """`Session.conversation` makes one. A new turn cancels an unfinished one, whose text so far stays in the chat."""

    def __init__(self, start: Callable[..., Generation], sequence: TokenSequence, system: str | None) -> None:
        self._start = start
        self._sequence = sequence
        self._turn: Callable[[], Generation | None] = lambda: None
        self._starting = threading.Lock()
        self.messages: list[dict[str, str]] = [] if system is None else [{"role": "system", "content": system}]

    def generate(self, text: str, **options: Unpack[GenerationOptions]) -> Generation:
        if not isinstance(text, str):
            raise InputError(f"a turn is a text, not a {type(text).__name__}.", "the conversation keeps the messages")
        question = {"role": "user", "content": text}

        def record(answer: Answer) -> None:
            self.messages += [question, {"role": "assistant", "content": answer.text}]

        with self._starting:
            if earlier := self._turn():
                earlier.cancel(wait=True)
            generation = self._start([*self.messages, question], options, self._lease, record)
            self._turn = weakref.ref(generation)
        return generation

    @contextlib.contextmanager
    def _lease(self, prompt: Sequence[int]) -> Iterator[TokenSequence]:
        self._sequence.rewind(self._sequence.shared_with(prompt))
        yield self._sequence
