"""Guess an answer's next tokens from what has followed the same tokens before, with no second model.

There are three sources: the answer and its prompt so far; the model's own likeliest successors at every token that it
has computed in this answer, which is the idea of Token Recycling (Luo and others); and the built-in text.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from inlay.models.predictions import KEPT, Predictions

Context = tuple[int, ...]  # the last few tokens
Chances = Sequence[tuple[int, float]]  # tokens, each with the chance that it comes next
Successors = Mapping[Context, Chances]

# These three were tuned on other prompts than those of the published figures. Each source takes its share of what the
# more specific ones have left. The first is by the length of the context that the text has had before.
_TRUST_IN_THE_TEXT = (0.05, 0.25, 0.45, 0.7)
_TRUST_IN_A_TABLE = 0.3
_TABLE_CONTEXTS = (2, 1)
_COMMONEST_TOKENS = 28  # They fill the tree after a token that no table has.
_LEAST_CHANCE = 0.002  # A less likely path seldom finds room in a tree, and is not worth the host's time.


@dataclass
class Tree:
    """Tokens that may follow a text. The first is known to, and each of the others follows an earlier one."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # -1 for the first

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        return cls(list(tokens), list(range(-1, len(tokens) - 1)))


def successors_in(sequences: Sequence[Sequence[int]], predictions: Predictions) -> Successors:
    """What usually follows each context in these texts: by the model where it predicted, and else by the text itself.
    The predictions are for the first tokens of all the sequences, taken as one."""
    predicted = _chances(predictions)
    totals: defaultdict[Context, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts: Counter[Context] = Counter()
    for tokens in sequences:
        for end in range(1, len(tokens) + 1):
            chances = next(predicted, None) or [(token, 1.0) for token in tokens[end : end + 1]]
            for context in {tuple(tokens[max(end - length, 0) : end]) for length in (*_TABLE_CONTEXTS, 0)}:
                counts[context] += 1
                for token, chance in chances:
                    totals[context][token] += chance
    table = {}
    for context, found in totals.items():
        best = heapq.nlargest(KEPT if context else _COMMONEST_TOKENS, found, key=found.__getitem__)
        table[context] = [(token, found[token] / counts[context]) for token in best]
    return table


class Guesser:
    """The guesses of one answer. It keeps nothing for the next, so that no answer depends on another."""

    def __init__(self, usual: Successors, text: Sequence[int]) -> None:
        self._usual = usual
        self._predicted: dict[Context, Chances] = {}
        self._followers: dict[Context, int] = {}
        self._end: Context = ()
        self._contexts: list[Context] = []  # at each token of the last tree
        for token in text:
            self.append(token)

    def append(self, token: int) -> None:
        for start in range(len(self._end)):
            self._followers[self._end[start:]] = token
        self._end = _extended(self._end, token)

    def tree(self, size: int, depth: int) -> Tree:
        """Up to `size` tokens, the likeliest first, from the text's last token on. No path has more than `depth`."""
        tree = Tree()
        self._contexts = []
        waiting = [(-1.0, 1, -1, self._end)]  # by falling chance: with the path's length, the parent and the context
        while waiting and len(tree.tokens) < size:
            priority, length, parent, context = heapq.heappop(waiting)
            if length < depth:
                for token, chance in self._children(context, -priority).items():
                    if chance > _LEAST_CHANCE:
                        heapq.heappush(waiting, (-chance, length + 1, len(tree.tokens), _extended(context, token)))
            tree.tokens.append(context[-1])
            tree.parents.append(parent)
            self._contexts.append(context)
        return tree

    def learn(self, predictions: Predictions) -> None:
        """Take what the model predicted at each token of the last tree, the wrong guesses too."""
        # The likeliest paths go last, so that theirs are the predictions that stay.
        for context, chances in reversed(list(zip(self._contexts, _chances(predictions), strict=True))):
            for length in _TABLE_CONTEXTS:
                self._predicted[context[-length:]] = chances

    def _children(self, context: Context, left: float) -> dict[int, float]:
        """Share out a path's chance among the tokens that may follow it."""
        children: defaultdict[int, float] = defaultdict(float)
        for start in range(len(context)):
            if (follower := self._followers.get(context[start:])) is not None:
                children[follower] = left * _TRUST_IN_THE_TEXT[len(context) - start - 1]
                left -= children[follower]
                break
        for length in _TABLE_CONTEXTS:
            for table in (self._predicted, self._usual):
                if chances := table.get(context[-length:]):
                    share = left * _TRUST_IN_A_TABLE
                    left -= share
                    for token, chance in chances:
                        children[token] += share * chance
        for token, chance in self._usual.get((), ())[: math.ceil(_COMMONEST_TOKENS * math.sqrt(left))]:
            children[token] += left * chance
        return children


def _extended(context: Context, token: int) -> Context:
    return (*context[1 - len(_TRUST_IN_THE_TEXT) :], token)


def _chances(predictions: Predictions) -> Iterator[Chances]:
    # In another place, the order of the likeliest tokens is less sure than the model was in this one.
    chances = np.sqrt(predictions.probabilities.astype(np.float32))
    chances /= np.maximum(chances.sum(axis=1, keepdims=True), 1)
    rows = zip(predictions.tokens.tolist(), chances.tolist(), strict=True)
    return (list(zip(*row, strict=True)) for row in rows)
