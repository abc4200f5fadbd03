"""Tell an answer's thinking, its text and its tool calls apart, as they arrive."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from inlay.models.chat import THINKING
from inlay.tasklib.chat.call_formats import CallFormat, ToolCall
from inlay.tasklib.generation.sampling import length_before_partial_match


class AnswerPart(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class AnswerForm:
    """What an answer may consist of."""

    may_think: bool = False
    # The prompt has opened the thinking.
    is_thinking: bool = False
    calls: CallFormat | None = None
    tools: Sequence[str] = ()
    # The answer goes on from the prompt's last words, so white space at its start counts.
    is_continued: bool = False

    def with_calls(self, calls: CallFormat, tools: Sequence[str]) -> Self:
        return replace(self, calls=calls, tools=tools)

    @property
    def marks(self) -> list[str]:
        """What must be seen in the text, even if it is a special token."""
        marks: list[str] = []
        if self.may_think:
            marks += THINKING
        if self.calls:
            marks += [self.calls.opening, self.calls.closing]
        return marks

    def parts(self, pieces: Iterator[str]) -> Iterator[AnswerPart]:
        reader = _Reader(pieces)
        for piece in self._reasoning(reader):
            yield AnswerPart(reasoning=piece)
        for piece in self._text(reader):
            yield AnswerPart(text=piece)
        if self.calls:
            calls, other_text = self.calls.read("".join(reader.rest()), self.tools)
            if calls:
                other_text = other_text.strip()
            yield AnswerPart(text=other_text, calls=calls)

    def _reasoning(self, reader: "_Reader") -> Iterator[str]:
        opening, closing = THINKING
        if self.is_thinking:
            if not self.is_continued:
                reader.skip("")
        elif self.may_think and reader.starts_with(opening):
            reader.skip(opening)
        else:
            return
        yield from reader.until(closing)
        reader.skip(closing)

    def _text(self, reader: "_Reader") -> Iterator[str]:
        """The text before any calls. Where those have no opening mark, an answer that starts as JSON has no text."""
        if self.calls and self.calls.opening:
            yield from reader.until(self.calls.opening)
        elif not self.calls or not reader.starts_with("{"):
            yield from reader.rest()


class _Reader:
    """Reads ahead no further than it must."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._held = ""

    def _read(self) -> bool:
        """Hold one more piece. Returns False if there is none."""
        piece = next(self._pieces, None)
        if piece is None:
            return False
        self._held += piece
        return True

    def starts_with(self, mark: str) -> bool:
        """Whether the mark comes next, after any white space."""
        while True:
            start = self._held.lstrip()
            is_undecided = len(start) < len(mark) and mark.startswith(start)
            if not is_undecided or not self._read():
                return start.startswith(mark)

    def skip(self, mark: str) -> None:
        """Pass over the mark, and the white space around it."""
        self._held = self._held.lstrip().removeprefix(mark)
        while not self._held.strip() and self._read():
            pass
        self._held = self._held.lstrip()

    def until(self, mark: str) -> Generator[str]:
        """The text before the mark, without the white space just before that."""
        while mark not in self._held:
            clear = self._held[: length_before_partial_match(self._held, [mark])].rstrip()
            if clear:
                self._held = self._held[len(clear) :]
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
        if held:
            yield held
        for piece in self._pieces:
            if piece:
                yield piece
