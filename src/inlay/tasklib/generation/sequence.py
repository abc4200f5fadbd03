"""Drive a decoder's static graphs: one sequence of tokens, and the states that belong to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from inlay.graph.arrays import Array, Floats, Zeros
from inlay.graph.tensors import Integers
from inlay.measures import common_prefix_length
from inlay.models import interface
from inlay.models.states import StateSpec, allow_drafts
from inlay.tasklib.generation.spans import EmbeddingRow, PromptItem, given_rows, rows_before, token_ids
from inlay.tasklib.generation.state_buffers import States
from inlay.tasklib.generation.token_tree import TokenTree, TreeAttention


class Executor(Protocol):
    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Run one graph on those of `tensors` that it reads."""


@dataclass(frozen=True)
class Graphs:
    """The graphs of one context length, part by part."""

    prefill: Sequence[Executor]
    decode: Sequence[Executor]
    draft: Sequence[Executor] = ()


@dataclass(frozen=True)
class StaticModel:
    """A loaded decoder. It holds no state, so any number of sequences can share it."""

    # This turns a step's token ids and its start into all that the parts read beside the states.
    prepare: Executor
    contexts: Mapping[int, Graphs]
    prefill_length: int
    states: Sequence[StateSpec]
    # This gives the logits of a whole window, where prefill gives those of its last token.
    head: Executor | None = None
    # This is entered around each step.
    guard: AbstractContextManager[object] = field(default_factory=nullcontext)
    # This is 0 where no draft graphs are open.
    draft_length: int = 0
    # The draft graphs give their logits in this form, or else as floats.
    draft_logits: Integers | None = None
    # This allocates the states.
    zeros: Zeros = np.zeros
    # This is the longest text for LongRoPE's short factors, if a longer one fits.
    short_factors_end: int | None = None
    # This is the size of the rows that may take the place of embeddings, if any may.
    row_size: int | None = None

    @property
    def context_length(self) -> int:
        return max(self.contexts)

    def uses_short_factors(self, length: int) -> bool:
        return self.short_factors_end is not None and length <= self.short_factors_end

    def step_end(self, start: int, end: int) -> int:
        """How far towards `end` one step can go, as it must not reach across a change of LongRoPE's factors."""
        if self.short_factors_end is not None and start < self.short_factors_end:
            return min(end, self.short_factors_end)
        return end


@dataclass(frozen=True)
class CheckedTree:
    """What the draft graphs made of a tree. Nothing of it is in the states yet.

    The logits are [tokens, vocabulary], in steps of `scale` from `zero_point`.
    """

    tree: TokenTree
    tensors: Mapping[str, Array]
    logits: Array
    scale: float = 1.0
    zero_point: int = 0


class TokenSequence:
    def __init__(self, model: StaticModel) -> None:
        self._model = model
        self._states = States(model.states, min(model.contexts), model.zeros)
        self._items: list[PromptItem] = []
        # So many of the first items went through prefill in windows that are counted from the start.
        self._prefilled = 0
        self._has_short_factors = model.uses_short_factors(0)
        # This is 0 where the sequence cannot check a tree of guesses.
        self.draft_length = 0
        if allow_drafts(model.states):
            self.draft_length = model.draft_length

    @property
    def length(self) -> int:
        return len(self._items)

    @property
    def is_full(self) -> bool:
        return self.length == self._model.context_length

    @property
    def room_in_context(self) -> int:
        """How many more tokens fit the shortest context that has room for any, and share the next one's RoPE."""
        return self._model.step_end(self.length, self._context_for(1)) - self.length

    def reusable_length(self, prompt: Sequence[PromptItem], *, whole_windows: bool = False) -> int:
        """How many of the prompt's first items are here, and can be rewound to.

        It is never all, as the last is read again for its logits. With `whole_windows`, only those windows count that
        a fresh start would compute alike.
        """
        if self._has_short_factors != self._model.uses_short_factors(len(prompt)):
            return 0
        length = common_prefix_length(self._items, prompt[:-1])
        step = 1
        if whole_windows:
            step = self._model.prefill_length
            length = min(length, self._prefilled)
            length -= length % step
        while not self._states.can_rewind(length) or rows_before(prompt, length):
            length -= step
        return length

    def rewind(self, length: int) -> None:
        """Keep the first `length` items. Every state can go back to 0, and to what `reusable_length` gives."""
        self._states.rewind(length)
        self._prefilled = min(self._prefilled, length)
        del self._items[length:]

    def attend_to(self, encoder_outputs: Mapping[str, Array]) -> None:
        """Start again from no tokens, with an encoder's outputs as the cross-attention states."""
        self.rewind(0)
        self._states.fill_cross_attention(encoder_outputs)

    def prefill(self, items: Sequence[PromptItem], *, every_position: bool = False) -> Iterator[Floats]:
        """Append any number of tokens or rows, a window at a time.

        Yields each window's last logits, [1, vocabulary], or with `every_position` those of all its items.
        """
        self._choose_factors(self.length + len(items))
        yield from self._read(items, every_position=every_position)

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        self._choose_factors(self.length + 1)
        context = self._context_for(1)
        return self._step([token], self._model.contexts[context].decode, 1, context)

    def check(self, tree: TokenTree) -> CheckedTree:
        """Compute each token of the tree as if its ancestors alone had been appended. The sequence stays as it is."""
        model = self._model
        attention = TreeAttention(tree, self.draft_length)
        self._choose_factors(self.length + 1)
        context = self._context_for(int(attention.depths.max()) + 1)
        with model.guard:
            tensors = self._inputs(tree.tokens, self.draft_length, context, attention.depths)
            attention.apply(tensors)
            for part in model.contexts[context].draft:
                tensors |= part.run(tensors)
        logits = tensors[interface.DRAFT_LOGITS][0, : len(tree.tokens)]
        if model.draft_logits is None:
            return CheckedTree(tree, tensors, logits)
        return CheckedTree(tree, tensors, logits, model.draft_logits.scale, model.draft_logits.zero_point)

    def accept(self, checked: CheckedTree, node: int) -> Floats:
        """Append a token of the tree, after its ancestors. Returns its logits, [1, vocabulary]."""
        taken = slice(node, node + 1)
        with self._model.guard:
            self._states.write(checked.tensors, self.length, taken)
        self._items.append(checked.tree.tokens[node])
        return (checked.logits[taken].astype(np.float32) - checked.zero_point) * np.float32(checked.scale)

    def _choose_factors(self, length: int) -> None:
        """Read the text again if LongRoPE's factors change. They follow its length, and every state depends on them."""
        if self._has_short_factors == self._model.uses_short_factors(length):
            return
        items = list(self._items)
        self.rewind(0)
        self._has_short_factors = not self._has_short_factors
        for _ in self._read(items, every_position=False):
            pass

    def _read(self, items: Sequence[PromptItem], *, every_position: bool) -> Iterator[Floats]:
        window = self._model.prefill_length
        is_aligned = self._prefilled == self.length and self.length % window == 0
        for in_window in _windows(items, window):
            self._states.take_snapshot(self.length)
            context = self._context_for(len(in_window))
            parts = self._model.contexts[context].prefill
            logits = self._step(in_window, parts, window, context, every_position=every_position)
            if is_aligned:
                self._prefilled = self.length
            yield logits

    def _step(
        self,
        items: Sequence[PromptItem],
        parts: Sequence[Executor],
        window: int,
        context: int,
        *,
        every_position: bool = False,
    ) -> Floats:
        count = len(items)
        with self._model.guard:
            tensors = self._inputs(items, window, context)
            for part in parts:
                tensors |= part.run(tensors)
            logits: Floats = tensors[interface.LOGITS][0]
            if every_position and count > 1:
                earlier = self._earlier_logits(parts[-1], tensors, count - 1)
                logits = np.concatenate([earlier, logits])
        self._states.write(tensors, self.length, slice(count))
        self._items += items
        return logits

    def _context_for(self, count: int) -> int:
        """The shortest context that holds so many more tokens."""
        needed = self.length + count
        if needed > self._model.context_length:
            raise IndexError(f"{needed} tokens do not fit a context of {self._model.context_length}")
        return min(length for length in self._model.contexts if length >= needed)

    def _inputs(
        self, items: Sequence[PromptItem], window: int, context: int, depths: Array | None = None
    ) -> dict[str, Array]:
        """What the graphs of this window and context read, for items that follow one another."""
        longest = self._model.context_length
        self._states.resize(context)
        ids = np.full((1, window), interface.PAD_TOKEN, np.int64)
        ids[0, : len(items)] = token_ids(items)
        if depths is None:
            shifts = np.zeros(1, np.int64)
        else:
            slots = np.minimum(self.length + np.arange(window), longest - 1)
            shifts = self.length + depths - slots
        first_rope_row = 0
        if self._has_short_factors:
            first_rope_row = longest
        tensors = self._model.prepare.run(
            {
                interface.INPUT_IDS: ids,
                interface.START: np.array([self.length], np.int64),
                interface.SHIFTS: shifts,
                **given_rows(items, window, self._model.row_size),
                interface.FIRST_ROPE_ROW: np.array([first_rope_row], np.int64),
            }
        )
        for name in interface.all_numbered(interface.MASK, tensors):
            # A mask is made for the longest context, in which its cache may have more rows than in this one.
            cached_rows = tensors[name].shape[-1] - window
            if context < cached_rows:
                tensors[name] = np.delete(tensors[name], slice(context, cached_rows), axis=-1)
        return tensors | self._states.tensors

    def _earlier_logits(self, last_part: Executor, tensors: dict[str, Array], count: int) -> Floats:
        """The logits of a window's earlier positions. A device has no graph for them, and is asked for each."""
        if self._model.head:
            return self._model.head.run(tensors)[interface.LOGITS][0, :count]
        rows = []
        for place in range(count):
            outputs = last_part.run(tensors | {interface.LAST: np.array([place], np.int32)})
            rows.append(outputs[interface.LOGITS][0])
        return np.concatenate(rows)


def _windows(items: Sequence[PromptItem], window: int) -> Iterator[Sequence[PromptItem]]:
    """A window ends at a multiple of its length, unless that would cut a span which attends both ways. Such a span
    starts a window of its own, and the bundle's windows are long enough to hold it."""
    start = 0
    while start < len(items):
        end = (start // window + 1) * window
        end -= rows_before(items, end)
        if end == start:
            first = items[start]
            assert isinstance(first, EmbeddingRow)
            end = start + first.span.count
        yield items[start:end]
        start = end
