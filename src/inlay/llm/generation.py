"""Greedy generation, streamed as text."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from inlay import progress
from inlay.llm.sequence import StaticModel, TokenSequence
from inlay.llm.tokenizer import Tokenizer

StopReason = Literal["end_token", "max_tokens", "context_full"]


class Generation(Iterator[str]):
    """Yields the answer piece by piece. `tokens` grows as it does, and `stop_reason` is set at the end."""

    def __init__(
        self,
        model: StaticModel,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        max_tokens: int | None,
    ) -> None:
        self.prompt_tokens = tuple(prompt)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self._pieces = tokenizer.stream(self._generate(model, end_tokens, max_tokens), after=prompt)

    def __next__(self) -> str:
        return next(self._pieces)

    def _generate(self, model: StaticModel, end_tokens: Collection[int], max_tokens: int | None) -> Iterator[int]:
        sequence = TokenSequence(model)
        with progress.step("read the prompt", len(self.prompt_tokens)) as advance:
            for logits in sequence.prefill(self.prompt_tokens):
                advance(len(logits))
        while (token := int(logits[-1].argmax())) not in end_tokens:
            self.tokens.append(token)
            yield token
            if len(self.tokens) == max_tokens:
                self.stop_reason = "max_tokens"
                return
            if sequence.length == model.context_length:
                self.stop_reason = "context_full"
                return
            logits = sequence.decode(token)
        self.stop_reason = "end_token"
