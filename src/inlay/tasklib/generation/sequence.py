"""Drive the static graphs: one sequence of tokens, and the cache that belongs to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from inlay.graph.arrays import Array, Floats, Zeros
from inlay.graph.tensors import Integers
from inlay.models import interface
from inlay.tasklib.generation.guesses import Tree
from inlay.tasklib.generation.kv_cache import Cache, CacheLayout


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
    prepare: Executor
    contexts: Mapping[int, Graphs]
    prefill_length: int
    cache: CacheLayout
    head: Executor | None = None  # gives the logits of a whole window, where prefill gives its last token's
    guard: AbstractContextManager[object] = field(default_factory=nullcontext)  # around each step
    draft_length: int = 0  # 0 where no draft graphs are open
    draft_logits: Integers | None = None  # the form in which those give their logits, if not as floats
    zeros: Zeros = np.zeros  # makes the cache
    short_factors_end: int | None = None  # the longest text for LongRoPE's short factors, if a longer one fits

    def uses_short_factors(self, length: int) -> bool:
        return self.short_factors_end is not None and length <= self.short_factors_end

    def step_end(self, start: int, end: int) -> int:
        """How far towards `end` one step can go, as it must not reach across a change of LongRoPE's factors."""
        if self.short_factors_end is not None and start < self.short_factors_end:
            return min(end, self.short_factors_end)
        return end

    @property
    def context_length(self) -> int:
        return max(self.contexts)


@dataclass(frozen=True)
class CheckedTree:
    """What the draft graphs made of a tree. Nothing of it is in the cache yet."""

    tree: Tree
    tensors: Mapping[str, Array]
    logits: Array  # [tokens, vocabulary], in steps of `scale` from `zero_point`
    scale: float
    zero_point: int


class TokenSequence:
    def __init__(self, model: StaticModel) -> None:
        self._model = model
        self._cache = Cache(model.cache, min(model.contexts), model.zeros)
        self._tokens: list[int] = []
        self._prefilled = 0  # the leading tokens that went through prefill in windows counted from the start
        self._has_short_factors = model.uses_short_factors(0)  # in the cached keys

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def is_full(self) -> bool:
        return len(self._tokens) == self._model.context_length

    @property
    def draft_length(self) -> int:
        return self._model.draft_length

    @property
    def room_in_context(self) -> int:
        """How many more tokens fit the shortest context that has room for any, and share the next one's RoPE."""
        return self._model.step_end(self.length, self._context_for(1)) - self.length

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens are here. Never all, as the last is read again for its logits."""
        if self._has_short_factors != self._model.uses_short_factors(len(prompt)):
            return 0
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        return next((index for index, (a, b) in enumerate(pairs) if a != b), min(self.length, len(prompt) - 1))

    def windows_shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens are here, in whole windows that a fresh start would compute alike."""
        size = self._model.prefill_length
        return min(self.shared_with(prompt), self._prefilled) // size * size

    def rewind(self, length: int) -> None:
        self._cache.clear(length, self.length)
        self._prefilled = min(self._prefilled, length)
        del self._tokens[length:]

    def prefill(self, tokens: Sequence[int], *, every_position: bool = False) -> Iterator[Floats]:
        """Append any number of tokens, a window at a time. Yields each window's last logits, [1, vocabulary], or with
        `every_position` all of them."""
        self._choose_factors(self.length + len(tokens))
        yield from self._read(tokens, every_position=every_position)

    def _choose_factors(self, length: int) -> None:
        """LongRoPE's factors follow the whole text's length, and every cached row depends on them. So when they
        change, the text is read again."""
        if self._has_short_factors != self._model.uses_short_factors(length):
            tokens = list(self._tokens)
            self.rewind(0)
            self._has_short_factors = not self._has_short_factors
            for _ in self._read(tokens, every_position=False):
                pass

    def _read(self, tokens: Sequence[int], *, every_position: bool) -> Iterator[Floats]:
        size = self._model.prefill_length
        for start in range(0, len(tokens), size):
            is_aligned = self._prefilled == self.length and not self.length % size
            logits = self._step(tokens[start : start + size], is_prompt=True, every_position=every_position)
            self._prefilled = self.length if is_aligned else self._prefilled
            yield logits

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        self._choose_factors(self.length + 1)
        return self._step([token], is_prompt=False)

    def check(self, tree: Tree) -> CheckedTree:
        """Compute each token of the tree as if its ancestors alone had been appended. The sequence stays as it is."""
        model = self._model
        depths, sees = _ancestry(tree.parents, model.draft_length)
        self._choose_factors(self.length + 1)
        context = self._context_for(int(depths.max()) + 1)
        with model.guard:
            tensors = self._inputs(tree.tokens, model.draft_length, context, depths)
            _place_as_tree(tensors, depths, sees)
            for part in model.contexts[context].draft:
                tensors |= part.run(tensors)
        form = model.draft_logits
        logits = tensors[interface.DRAFT_LOGITS][0, : len(tree.tokens)]
        return CheckedTree(tree, tensors, logits, form.scale if form else 1.0, form.zero_point if form else 0)

    def accept(self, checked: CheckedTree, node: int) -> Floats:
        """Append a token of the tree, after its ancestors. Returns its logits, [1, vocabulary]."""
        taken = slice(node, node + 1)
        with self._model.guard:
            self._cache.write(checked.tensors, self.length, taken)
        self._tokens.append(checked.tree.tokens[node])
        return (checked.logits[taken].astype(np.float32) - checked.zero_point) * np.float32(checked.scale)

    def _step(self, tokens: Sequence[int], *, is_prompt: bool, every_position: bool = False) -> Floats:
        model = self._model
        count = len(tokens)
        context = self._context_for(count)
        parts = model.contexts[context].prefill if is_prompt else model.contexts[context].decode
        with model.guard:
            tensors = self._inputs(tokens, model.prefill_length if is_prompt else 1, context)
            for part in parts:
                tensors |= part.run(tensors)
            logits: Floats = tensors[interface.LOGITS][0]
            if every_position and count > 1:
                logits = np.concatenate([self._earlier_logits(parts[-1], tensors, count - 1), logits])
        self._cache.write(tensors, self.length, slice(count))
        self._tokens += tokens
        return logits

    def _context_for(self, count: int) -> int:
        """The shortest context that holds so many more tokens."""
        if (needed := self.length + count) > self._model.context_length:
            raise IndexError(f"{needed} tokens do not fit a context of {self._model.context_length}")
        return min(length for length in self._model.contexts if length >= needed)

    def _inputs(
        self, tokens: Sequence[int], window: int, context: int, depths: Array | None = None
    ) -> dict[str, Array]:
        """What the graphs of this window and context read, for tokens that follow one another."""
        self._cache.resize(context)
        ids = np.full((1, window), interface.PAD_TOKEN, np.int64)
        ids[0, : len(tokens)] = tokens
        start = np.array([self.length], np.int64)
        if depths is None:
            shifts = np.zeros(1, np.int64)
        else:
            slots = np.minimum(self.length + np.arange(window), self._model.context_length - 1)
            shifts = self.length + depths - slots
        first_rope_row = self._model.context_length if self._has_short_factors else 0
        given = {interface.INPUT_IDS: ids, interface.START: start, interface.SHIFTS: shifts}
        given[interface.FIRST_ROPE_ROW] = np.array([first_rope_row], np.int64)
        tensors = self._model.prepare.run(given)
        if context < (longest := self._model.context_length):
            for name in interface.all_numbered(interface.MASK, tensors):
                tensors[name] = np.delete(tensors[name], slice(context, longest), axis=-1)
        return tensors | self._cache.tensors

    def _earlier_logits(self, last_part: Executor, tensors: dict[str, Array], count: int) -> Floats:
        """The logits of a window's earlier positions. A device has no graph for them, and is asked for each."""
        if self._model.head:
            return self._model.head.run(tensors)[interface.LOGITS][0, :count]
        asked = (tensors | {interface.LAST: np.array([place], np.int32)} for place in range(count))
        return np.concatenate([last_part.run(each)[interface.LOGITS][0] for each in asked])


def _ancestry(parents: Sequence[int], window: int) -> tuple[Array, Array]:
    """Each token's depth, and which tokens it sees: itself and its ancestors. Padding sees only itself."""
    sees = np.eye(window, dtype=bool)
    for node, parent in enumerate(parents[1:], start=1):
        sees[node] |= sees[parent]
    return sees.sum(axis=1) - 1, sees


def _place_as_tree(tensors: dict[str, Array], depths: Array, sees: Array) -> None:
    """Give each token the position, and the view of the cache, of the token of a chain that lies as deep."""
    window = len(depths)
    for name in (*interface.all_numbered(interface.COS, tensors), *interface.all_numbered(interface.SIN, tensors)):
        tensors[name] = tensors[name].take(depths, axis=2)
    for name in interface.all_numbered(interface.MASK, tensors):
        chain = tensors[name]
        closed = chain[0, 0, 0, -1]  # The first token never sees the last.
        mask = chain.reshape(-1, window, chain.shape[-1]).take(depths, axis=1)
        mask[..., -window:] = np.where(sees, mask[..., -window:][..., depths], closed)
        tensors[name] = mask.reshape(chain.shape)
