"""An answer, streamed as text."""

import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from inlay import progress
from inlay.errors import VendorError
from inlay.graph.arrays import Floats
from inlay.tasklib.chat.call_formats import ToolCall
from inlay.tasklib.chat.grammars import Constraint, Grammars
from inlay.tasklib.chat.prompts import Question
from inlay.tasklib.chat.token_rules import under_the_models_rules
from inlay.tasklib.generation.drafting import Drafter
from inlay.tasklib.generation.guesses import Successors
from inlay.tasklib.generation.sampling import log_softmax, until_stop
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.stream import Stream

StopReason = Literal["end_token", "stop_string", "max_tokens", "context_full", "cancelled"]
# Lends a sequence that holds a start of the prompt, for as long as tokens are being made.
Lease = AbstractContextManager[TokenSequence]


class NonFiniteLogitsError(VendorError):
    """The model's logits hold NaN or an infinity, so no token can be chosen from them."""


@dataclass
class Answer:
    question: Question
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    cached_tokens: int = 0
    stop_reason: StopReason | None = None
    is_cancelled: bool = False


class Generation(Stream[str]):
    """Yields the answer piece by piece, to `for` or to `async for`. Dropping it, or `cancel`, ends it at once."""

    def __init__(
        self,
        lease: Lease,
        grammars: Grammars,
        question: Question,
        on_end: Callable[[Answer], None] | None = None,
        guesses: Successors | None = None,
    ) -> None:
        self._answer = answer = Answer(question)
        tokens = _tokens(answer, lease, grammars, grammars.constraint(question), guesses)
        super().__init__(_pieces(answer, tokens, grammars, on_end), answer)

    @property
    def prompt_tokens(self) -> tuple[int, ...]:
        return self._answer.question.tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be read again."""
        return self._answer.cached_tokens

    @property
    def dropped_messages(self) -> int:
        """How many of the oldest messages were left out, with `truncation="auto"`."""
        return len(self._answer.question.dropped)

    @property
    def tokens(self) -> list[int]:
        return self._answer.tokens

    @property
    def text(self) -> str:
        """All that has been yielded so far."""
        return self._answer.text

    @property
    def reasoning(self) -> str:
        """What the model has thought before its answer. It is not yielded."""
        return self._answer.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """In OpenAI's shape, once the answer has ended."""
        return self._answer.tool_calls

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        """In OpenAI's shape, for each of the `tokens`, if they were asked for. No sampling option changes them."""
        return self._answer.logprobs

    @property
    def stop_reason(self) -> StopReason | None:
        return self._answer.stop_reason

    def __next__(self) -> str:
        while not (piece := self._advance()):
            pass
        return piece

    def steps(self) -> Iterator[str]:
        """The pieces, and an empty one whenever there is more `reasoning` or there are more `tool_calls`."""
        return iter(self._advance, None)

    async def steps_async(self) -> AsyncIterator[str]:
        steps = self.steps()
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield await self._off_the_loop(steps)

    def _end(self) -> None:
        self._answer.stop_reason = self._answer.stop_reason or "cancelled"
        super()._end()


def _pieces(
    answer: Answer, tokens: Generator[int], grammars: Grammars, on_end: Callable[[Answer], None] | None
) -> Generator[str]:
    def stop() -> None:
        answer.stop_reason = "stop_string"
        tokens.close()

    question = answer.question
    decoded = grammars.tokenizer.stream(tokens, after=question.tokens, shown=question.form.marks)
    try:
        for part in question.form.parts(until_stop(decoded, question.sampling.stop_strings, stop)):
            answer.text += part.text
            answer.reasoning += part.reasoning
            answer.tool_calls += part.calls if question.options.parallel_tool_calls else part.calls[:1]
            yield part.text
    except GeneratorExit:
        answer.stop_reason = answer.stop_reason or "cancelled"
        raise
    finally:
        tokens.close()
        if on_end and answer.stop_reason:
            on_end(answer)


def _tokens(
    answer: Answer, lease: Lease, grammars: Grammars, constraint: Constraint | None, guesses: Successors | None
) -> Generator[int]:
    """The lease ends before the last token is handed over, as its reader may never come back."""
    prompt = answer.question.tokens
    sampling = answer.question.sampling
    sample = sampling.chooser()

    def choose(logits: Floats) -> int:
        if not np.isfinite(logits).all():
            # Any row of the cache may hold NaN by now, and attention would spread it even from behind a mask.
            sequence.rewind(0)
            raise NonFiniteLogitsError(
                f"the model's logits are infinite or NaN at token {len(answer.tokens) + 1:,} of the answer, "
                "most likely because a value went beyond fp16's limit of 65,504.",
                "build the model with --backend npu, which calibrates its ranges, or try another prompt",
            )
        ruled = under_the_models_rules(logits, prompt, answer.tokens, answer.question.defaults, grammars.end_tokens)
        adjusted = sampling.adjusted(ruled, prompt, answer.tokens)
        return sample(constraint.restrict(adjusted) if constraint else adjusted)

    with lease as sequence:
        answer.cached_tokens = sequence.length
        with progress.step("read the prompt", len(prompt) - sequence.length) as advance:
            read = sequence.length
            for logits in sequence.prefill(prompt[read:]):  # noqa: B007  (the last window's are used below)
                advance(sequence.length - read)
                read = sequence.length
                if answer.is_cancelled:
                    break
        decode = sequence.decode if guesses is None else Drafter(sequence, guesses, prompt).decode
        while not answer.is_cancelled and (token := choose(logits[-1])) not in grammars.end_tokens:
            answer.tokens.append(token)
            if constraint:
                constraint.accept(token)
            if sampling.records_logprobs:
                answer.logprobs.append(_logprobs(logits[-1], token, sampling.top_logprobs or 0, grammars))
            if len(answer.tokens) == sampling.max_tokens or sequence.is_full:
                answer.stop_reason = "max_tokens" if len(answer.tokens) == sampling.max_tokens else "context_full"
                break
            yield token
            logits = decode(token)
        else:
            answer.stop_reason = "cancelled" if answer.is_cancelled else "end_token"
            return
    yield token


def _logprobs(logits: Floats, chosen: int, count: int, grammars: Grammars) -> dict[str, Any]:
    logprobs = log_softmax(logits)

    def entry(token: int) -> dict[str, Any]:
        spelled = grammars.bytes_of(token)
        return {"token": spelled.decode(errors="replace"), "logprob": float(logprobs[token]), "bytes": list(spelled)}

    likeliest: Sequence[int] = np.argpartition(-logprobs, count)[:count].tolist()
    return {
        **entry(chosen),
        "top_logprobs": [entry(each) for each in sorted(likeliest, key=lambda t: (-logprobs[t], t))],
    }
