"""Tell an answer's thinking, its text and its tool calls apart, as they arrive."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from inlay.models.chat import THINKING
from inlay.tasklib.chat.call_formats import CallFormat, ToolCall


class AnswerPart(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class AnswerForm:
    may_think: bool = False
    is_thinking: bool = False  # The prompt has opened the thinking.
    calls: CallFormat | None = None
    tools: Sequence[str] = ()
    is_continued: bool = False  # It goes on from the prompt's last words, so white space at its start counts.

    def with_calls(self, calls: CallFormat, tools: Sequence[str]) -> Self:
        return replace(self, calls=calls, tools=tools)

    @property
    def marks(self) -> list[str]:
        """What must be seen in the text, even if it is a special token."""
        return [*THINKING * self.may_think, *((self.calls.opening, self.calls.closing) if self.calls else ())]

    def parts(self, pieces: Iterator[str]) -> Iterator[AnswerPart]:
        text = _Reader(pieces)
        if self.is_thinking or (self.may_think and text.starts_with(THINKING[0])):
            if not self.is_thinking:
                text.skip(THINKING[0])
            elif not self.is_continued:
                text.skip("")
            yield from (AnswerPart(reasoning=piece) for piece in text.until(THINKING[1]))
            text.skip(THINKING[1])
        if self.calls and self.calls.opening:
            yield from map(AnswerPart, text.until(self.calls.opening))
        elif not self.calls or not text.starts_with("{"):
            yield from map(AnswerPart, text.rest())
        if self.calls:
            calls, other = self.calls.read("".join(text.rest()), self.tools)
            yield AnswerPart(other.strip() if calls else other, calls=calls)


class _Reader:
    """Reads ahead no further than it must."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._held = ""

    def _read(self) -> bool:
        piece = next(self._pieces, None)
        self._held += piece or ""
        return piece is not None

    def starts_with(self, mark: str) -> bool:
        """After any white space."""
        while len(start := self._held.lstrip()) < len(mark) and mark.startswith(start) and self._read():
            pass
        return self._held.lstrip().startswith(mark)

    def skip(self, mark: str) -> None:
        """With the white space around it."""
        self._held = self._held.lstrip().removeprefix(mark)
        while not self._held.strip() and self._read():
            pass
        self._held = self._held.lstrip()

    def until(self, mark: str) -> Generator[str]:
        """The text before the mark, without the white space just before that."""
        while mark not in self._held:
            held = self._held
            unclear = next(at for at in range(len(held) + 1) if mark.startswith(held[at:]))
            if clear := held[:unclear].rstrip():
                self._held = held[len(clear) :]
                yield clear
            if not self._read():
                yield from self.rest()
                return
        before = self._held.partition(mark)[0]
        self._held = self._held[len(before) :]
        yield before.rstrip()

    def rest(self) -> Iterator[str]:
        held = self._held
        self._held = ""
        return filter(None, itertools.chain([held], self._pieces))
