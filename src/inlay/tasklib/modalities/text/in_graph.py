"""A tokenizer's output as the inputs of a graph of one length, in standard operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

TOKEN_IDS = "token_ids"
TYPE_IDS = "type_ids"
WORD_IDS = "word_ids"
PROMPT_TOKENS = "prompt_tokens"
_SHAPE = (1, "tokens")


class TokenInputs:
    """The inputs of a text. Each method gives a row of `length` numbers, and adds any input that it needs."""

    def __init__(self, host: HostGraph, length: int, sure_padding: int | None) -> None:
        """`sure_padding` is a token with which no text ends, so that any at the end can only be padding."""
        self._host = host
        self._length = length
        meaning = f"A text's tokens, with the special ones and no padding. There may be up to {length:,}."
        ids = host.input(TOKEN_IDS, np.int64, _SHAPE, meaning)[0]
        self._given_count = ids.size(0)
        if sure_padding is not None:
            ends = (self._given_count.arange() + 1).where(~ids.equals(sure_padding), 0)
            ids = ids[: ends.pad([1], [0]).max()]
        fault = f"the text must have from 1 to {length:,} tokens"
        self._ids = ids.checked((ids.size(0) >= 1) & (ids.size(0) <= length), fault)
        self._count = self._ids.size(0)
        self._positions = host.tensor(np.arange(length), np.int64)
        self.is_token = self._positions < self._count

    def ids(self, padding_token: int, vocab_size: int | None) -> Expr:
        """The NPU would read beyond its table for an id that is not in it."""
        is_known = self._ids >= 0
        if vocab_size:
            is_known &= self._ids < vocab_size
        ids = self._ids.checked(is_known.all(), "the text has a token for which the model has no embedding")
        return self._padded(ids, padding_token)

    def type_ids(self) -> Expr:
        return self._one_for_each_token(TYPE_IDS, "Each token's type, as the tokenizer gives it.", 0)

    def word_ids(self) -> Expr:
        return self._one_for_each_token(WORD_IDS, "The number of each token's word, or -1 for a special token.", -1)

    def is_past_the_prompt(self) -> Expr:
        meaning = "How many of the first tokens are left out of the pooling, as the prompt's. With no prompt it is 0."
        return self.is_token & (self._positions >= self._host.input(PROMPT_TOKENS, np.int64, [1], meaning))

    def _one_for_each_token(self, name: str, meaning: str, padding: int) -> Expr:
        row = self._host.input(name, np.int64, _SHAPE, meaning)[0]
        row = row.checked(row.size(0).equals(self._given_count), f"there are not as many {name} as tokens")
        return self._padded(row[: self._count], padding)

    def _padded(self, row: Expr, value: int) -> Expr:
        return row.pad([0], [self._length - self._count], value)
