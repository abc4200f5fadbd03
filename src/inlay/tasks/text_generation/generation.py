"""An answer, streamed as text."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

from inlay import progress
from inlay.models.tokenizer import Tokenizer
from inlay.tasks.decoding.sampling import Sampling, until_stop
from inlay.tasks.decoding.stream import Stream
from inlay.tasks.text_generation.drafting import Drafter
from inlay.tasks.text_generation.guesses import Successors
from inlay.tasks.text_generation.sequence import TokenSequence

StopReason = Literal["end_token", "stop_string", "max_tokens", "context_full", "cancelled"]
# Lends a sequence that holds a start of the prompt, for as long as tokens are being made.
Lease = AbstractContextManager[TokenSequence]


@dataclass
class Answer:
    prompt: tuple[int, ...]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    cached_tokens: int = 0
    stop_reason: StopReason | None = None
    is_cancelled: bool = False


class Generation(Stream[str]):
    """Yields the answer piece by piece, to `for` or to `async for`. Dropping it, or `cancel`, ends it at once."""

    def __init__(
        self,
        lease: Lease,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        sampling: Sampling,
        on_end: Callable[[Answer], None] | None = None,
        guesses: Successors | None = None,
    ) -> None:
        self._answer = answer = Answer(tuple(prompt))
        tokens = _tokens(answer, lease, end_tokens, sampling, guesses)
        super().__init__(_pieces(answer, tokens, tokenizer, sampling, on_end), answer)

    @property
    def prompt_tokens(self) -> tuple[int, ...]:
        return self._answer.prompt

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be read again."""
        return self._answer.cached_tokens

    @property
    def tokens(self) -> list[int]:
        return self._answer.tokens

    @property
    def text(self) -> str:
        """All that has been yielded so far."""
        return self._answer.text

    @property
    def stop_reason(self) -> StopReason | None:
        return self._answer.stop_reason

    def _end(self) -> None:
        self._answer.stop_reason = self._answer.stop_reason or "cancelled"
        super()._end()


def _pieces(
    answer: Answer,
    tokens: Generator[int],
    tokenizer: Tokenizer,
    sampling: Sampling,
    on_end: Callable[[Answer], None] | None,
) -> Generator[str]:
    def stop() -> None:
        answer.stop_reason = "stop_string"
        tokens.close()

    try:
        for piece in until_stop(tokenizer.stream(tokens, after=answer.prompt), sampling.stop_strings, stop):
            answer.text += piece
            yield piece
    except GeneratorExit:
        answer.stop_reason = answer.stop_reason or "cancelled"
        raise
    finally:
        tokens.close()
        if on_end and answer.stop_reason:
            on_end(answer)


def _tokens(
    answer: Answer, lease: Lease, end_tokens: Collection[int], sampling: Sampling, guesses: Successors | None
) -> Generator[int]:
    """The lease ends before the last token is handed over, as its reader may never come back."""
    choose = sampling.chooser()
    with lease as sequence:
        answer.cached_tokens = sequence.length
        with progress.step("read the prompt", len(answer.prompt) - sequence.length) as advance:
            read = sequence.length
            for logits in sequence.prefill(answer.prompt[read:]):  # noqa: B007  (the last window's are used below)
                advance(sequence.length - read)
                read = sequence.length
                if answer.is_cancelled:
                    break
        decode = sequence.decode if guesses is None else Drafter(sequence, guesses, answer.prompt).decode
        while not answer.is_cancelled and (token := choose(logits[-1])) not in end_tokens:
            answer.tokens.append(token)
            if len(answer.tokens) == sampling.max_tokens or sequence.is_full:
                answer.stop_reason = "max_tokens" if len(answer.tokens) == sampling.max_tokens else "context_full"
                break
            yield token
            logits = decode(token)
        else:
            answer.stop_reason = "cancelled" if answer.is_cancelled else "end_token"
            return
    yield token
