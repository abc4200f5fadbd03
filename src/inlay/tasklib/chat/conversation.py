"""A chat that keeps its messages and its own states from turn to turn."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from inlay.errors import InputError
from inlay.models.chat import Messages
from inlay.tasklib.chat.answers import Answer, Generation
from inlay.tasklib.chat.photo_prompts import user_message
from inlay.tasklib.generation.options import GenerationOptions
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.spans import PromptItem


class Conversation:
    """`Session.conversation` makes one. A new turn cancels an unfinished one, whose text so far stays in the chat."""

    def __init__(self, start: Callable[..., Generation], sequence: TokenSequence, system: str | None) -> None:
        self._start = start
        self._sequence = sequence
        self._turn: Callable[[], Generation | None] = lambda: None
        self._starting = threading.Lock()
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})

    def generate(self, text: str, images: Sequence[object] = (), **options: Unpack[GenerationOptions]) -> Generation:
        """Answer the user's next turn, and add both to `messages`. The options are those of `Session.generate`."""
        if not isinstance(text, str):
            raise InputError(f"a turn is a text, not a {type(text).__name__}.", "the conversation keeps the messages")
        return self._continue([user_message(text, images)], options)

    def give_results(self, results: Mapping[str, str], **options: Unpack[GenerationOptions]) -> Generation:
        """Go on from the last answer's tool calls, with each one's result by its id."""
        messages = [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results.items()]
        return self._continue(messages, options)

    def _continue(self, new: Messages, options: GenerationOptions) -> Generation:
        if options.get("continue_final_message") or options.get("add_generation_prompt") is False:
            raise InputError(
                "a conversation opens a new answer at each turn.", "to continue a message, use `Session.generate`"
            )

        def record(answer: Answer) -> None:
            said: dict[str, Any] = {"role": "assistant", "content": answer.text}
            if answer.tool_calls:
                # A template shows the thinking again while the same question is being answered.
                said |= {"tool_calls": answer.tool_calls, "reasoning_content": answer.reasoning}
            for message in new:
                self.messages.append(dict(message))
            self.messages.append(said)
            del self.messages[answer.question.dropped.start : answer.question.dropped.stop]

        with self._starting:
            earlier = self._turn()
            if earlier:
                earlier.cancel(wait=True)
            generation = self._start([*self.messages, *new], options, self._lease, record)
            self._turn = weakref.ref(generation)
        return generation

    @contextlib.contextmanager
    def _lease(self, prompt: Sequence[PromptItem]) -> Iterator[TokenSequence]:
        self._sequence.rewind(self._sequence.reusable_length(prompt))
        yield self._sequence
