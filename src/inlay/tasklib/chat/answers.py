"""An answer, streamed as text."""

import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from inlay import progress
from inlay.errors import VendorError
from inlay.graph.arrays import Floats
from inlay.tasklib.chat.call_formats import ToolCall
from inlay.tasklib.chat.grammars import Constraint, Grammars
from inlay.tasklib.chat.prompts import PhotoTiles, Question
from inlay.tasklib.chat.token_rules import under_the_models_rules
from inlay.tasklib.generation.drafting import Drafter
from inlay.tasklib.generation.ngrams import NgramTable
from inlay.tasklib.generation.sampling import log_softmax, until_stop
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.stream import Stream
from inlay.tasklib.generation.token_loop import generate_tokens

StopReason = Literal["end_token", "stop_string", "max_tokens", "context_full", "cancelled"]
# A lease lends a sequence that holds a start of the prompt, for as long as tokens are being made.
Lease = AbstractContextManager[TokenSequence]


class NonFiniteLogitsError(VendorError):
    """The model's logits hold NaN or an infinity, so no token can be chosen from them."""


@dataclass
class Answer:
    question: Question
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0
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
        ngrams: NgramTable | None = None,
    ) -> None:
        self._answer = Answer(question)
        tokens = _tokens(self._answer, lease, grammars, grammars.constraint(question), ngrams)
        super().__init__(_pieces(self._answer, tokens, grammars, on_end), self._answer)

    @property
    def prompt_tokens(self) -> tuple[int, ...]:
        """The prompt as the model read it, with its template."""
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
    def photo_tiles(self) -> tuple[PhotoTiles, ...]:
        """For each photo, the tiles that it was `given`, which are fewer than it `wanted` if the context is short."""
        return self._answer.question.photo_tiles

    @property
    def tokens(self) -> list[int]:
        """The answer's tokens so far, with those of any reasoning and calls."""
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
    def reasoning_tokens(self) -> int:
        """How many of the `tokens` it took to write the `reasoning`."""
        return self._answer.reasoning_tokens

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
        """Why the answer ended: "end_token", "stop_string", "max_tokens", "context_full" or "cancelled"."""
        return self._answer.stop_reason

    def __next__(self) -> str:
        piece = self._advance()
        while not piece:
            piece = self._advance()
        return piece

    def steps(self) -> Iterator[str]:
        """The pieces, and an empty one whenever there is more `reasoning` or there are more `tool_calls`."""
        return iter(self._advance, None)

    async def steps_async(self) -> AsyncIterator[str]:
        """`steps`, for `async for`."""
        steps = self.steps()
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield await self._off_the_loop(steps)

    def _end(self) -> None:
        if self._answer.stop_reason is None:
            self._answer.stop_reason = "cancelled"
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
            if part.reasoning:
                answer.reasoning += part.reasoning
                answer.reasoning_tokens = len(answer.tokens)
            if question.options.parallel_tool_calls:
                answer.tool_calls += part.calls
            else:
                answer.tool_calls += part.calls[:1]
            yield part.text
    except GeneratorExit:
        if answer.stop_reason is None:
            answer.stop_reason = "cancelled"
        raise
    finally:
        tokens.close()
        if on_end and answer.stop_reason:
            on_end(answer)


def _tokens(
    answer: Answer, lease: Lease, grammars: Grammars, constraint: Constraint | None, ngrams: NgramTable | None
) -> Generator[int]:
    """The lease ends before the last token is handed over, as its reader may never come back."""
    prompt = answer.question.tokens
    sampling = answer.question.sampling
    sample = sampling.chooser()

    def choose(logits: Floats) -> int:
        if not np.isfinite(logits).all():
            # Any state may hold NaN by now, and attention would spread it even from behind a mask.
            sequence.rewind(0)
            raise NonFiniteLogitsError(
                f"the model's logits are infinite or NaN at token {len(answer.tokens) + 1:,} of the answer, "
                "most likely because a value went beyond fp16's limit of 65,504.",
                "build the model with --backend npu, which calibrates its ranges, or try another prompt",
            )
        ruled = under_the_models_rules(logits, prompt, answer.tokens, answer.question.defaults, grammars.end_tokens)
        adjusted = sampling.adjusted(ruled, prompt, answer.tokens)
        if constraint:
            adjusted = constraint.restrict(adjusted)
        return sample(adjusted)

    with lease as sequence:
        answer.cached_tokens = sequence.length
        logits = _read_prompt(sequence, answer)
        drafter = None
        if ngrams is not None and sequence.draft_length:
            drafter = Drafter(sequence, ngrams, prompt)
        for chosen in generate_tokens(
            sequence,
            logits,
            choose,
            grammars.end_tokens,
            max_tokens=sampling.max_tokens,
            drafter=drafter,
            is_cancelled=lambda: answer.is_cancelled,
        ):
            if chosen.stop_reason == "end_token":
                answer.stop_reason = "end_token"
                return
            answer.tokens.append(chosen.token)
            if constraint:
                constraint.accept(chosen.token)
            if sampling.records_logprobs:
                answer.logprobs.append(_logprobs(chosen.logits, chosen.token, sampling.top_logprobs or 0, grammars))
            if chosen.stop_reason:
                answer.stop_reason = chosen.stop_reason
                break
            yield chosen.token
        else:
            answer.stop_reason = "cancelled"
            return
    yield chosen.token


def _read_prompt(sequence: TokenSequence, answer: Answer) -> Floats:
    """Prefill what the sequence lacks, until the answer is cancelled. Returns the last logits, [vocabulary]."""
    unread = answer.question.prompt[sequence.length :]
    with progress.step("read the prompt", len(unread)) as advance:
        reported = sequence.length
        for window_logits in sequence.prefill(unread):
            logits: Floats = window_logits[-1]
            advance(sequence.length - reported)
            reported = sequence.length
            if answer.is_cancelled:
                break
    return logits


def _logprobs(logits: Floats, chosen: int, count: int, grammars: Grammars) -> dict[str, Any]:
    """The chosen token and the `count` likeliest ones, in OpenAI's shape."""
    logprobs = log_softmax(logits)

    def entry(token: int) -> dict[str, Any]:
        spelled = grammars.bytes_of(token)
        return {"token": spelled.decode(errors="replace"), "logprob": float(logprobs[token]), "bytes": list(spelled)}

    likeliest: list[int] = np.argpartition(-logprobs, count)[:count].tolist()
    likeliest.sort(key=lambda token: (-logprobs[token], token))
    return {**entry(chosen), "top_logprobs": [entry(token) for token in likeliest]}
