"""Guess an answer's next tokens from what has followed the same n-grams before, with no second model.

There are three sources: the answer and its prompt so far; the model's own likeliest successors at every token that it
has computed in this answer, which is the idea of Token Recycling (Luo and others); and the built-in text.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from inlay.models.predictions import KEPT, Predictions
from inlay.tasklib.generation.token_tree import TokenTree

Ngram = tuple[int, ...]
# Each candidate is a token, and the probability that it comes next.
Candidates = Sequence[tuple[int, float]]
NgramTable = Mapping[Ngram, Candidates]

# These three were tuned on other prompts than those of the published figures. Each source takes its share of what the
# more specific ones have left. The first is by the length of the n-gram that the text has had before.
_TRUST_IN_THE_TEXT = (0.05, 0.25, 0.45, 0.7)
_TRUST_IN_A_TABLE = 0.3
_TABLE_NGRAM_LENGTHS = (2, 1)
# The commonest tokens fill the tree after a token that no table has.
_COMMONEST_TOKENS = 28
# A less likely path seldom finds room in a tree, and is not worth the host's time.
_LEAST_PROBABILITY = 0.002


def build_ngram_table(sequences: Sequence[Sequence[int]], predictions: Predictions) -> NgramTable:
    """What usually follows each n-gram in these texts: by the model where it predicted, and else by the text itself.

    The predictions are for the first tokens of all the sequences, taken as one.
    """
    predicted = _candidates(predictions)
    totals: defaultdict[Ngram, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts: Counter[Ngram] = Counter()
    for tokens in sequences:
        for end in range(1, len(tokens) + 1):
            candidates = next(predicted, [])
            if not candidates and end < len(tokens):
                candidates = [(tokens[end], 1.0)]
            for ngram in _ngrams_before(tokens, end):
                counts[ngram] += 1
                for token, probability in candidates:
                    totals[ngram][token] += probability

    table = {}
    for ngram, total_of_token in totals.items():
        kept = KEPT if ngram else _COMMONEST_TOKENS
        best = heapq.nlargest(kept, total_of_token, key=total_of_token.__getitem__)
        table[ngram] = [(token, total_of_token[token] / counts[ngram]) for token in best]
    return table


def _ngrams_before(tokens: Sequence[int], end: int) -> set[Ngram]:
    """The table's n-grams that end there. The empty one is among them, and gathers the commonest tokens."""
    ngrams: set[Ngram] = {()}
    for length in _TABLE_NGRAM_LENGTHS:
        start = max(end - length, 0)
        ngrams.add(tuple(tokens[start:end]))
    return ngrams


class NgramProposer:
    """Proposes the guesses of one answer. It keeps nothing for the next, so that no answer depends on another."""

    def __init__(self, built_in: NgramTable, text: Sequence[int]) -> None:
        self._built_in = built_in
        self._predicted: dict[Ngram, Candidates] = {}
        self._follower_in_text: dict[Ngram, int] = {}
        self._ending: Ngram = ()
        # These are the n-grams that end at each token of the last tree.
        self._tree_ngrams: list[Ngram] = []
        for token in text:
            self.append(token)

    def append(self, token: int) -> None:
        for start in range(len(self._ending)):
            self._follower_in_text[self._ending[start:]] = token
        self._ending = _extended(self._ending, token)

    def tree(self, size: int, depth: int) -> TokenTree:
        """Up to `size` tokens, the likeliest first, from the text's last token on. No path has more than `depth`."""
        tree = TokenTree()
        self._tree_ngrams = []
        # The heap gives the likeliest path first. An entry is its negated probability, length, parent and n-gram.
        waiting = [(-1.0, 1, -1, self._ending)]
        while waiting and len(tree.tokens) < size:
            priority, length, parent, ngram = heapq.heappop(waiting)
            node = len(tree.tokens)
            if length < depth:
                for token, probability in self._children(ngram, -priority).items():
                    if probability > _LEAST_PROBABILITY:
                        heapq.heappush(waiting, (-probability, length + 1, node, _extended(ngram, token)))
            tree.tokens.append(ngram[-1])
            tree.parents.append(parent)
            self._tree_ngrams.append(ngram)
        return tree

    def learn(self, predictions: Predictions) -> None:
        """Take what the model predicted at each token of the last tree, the wrong guesses too."""
        learned = list(zip(self._tree_ngrams, _candidates(predictions), strict=True))
        # The likeliest paths go last, so that theirs are the predictions that stay.
        for ngram, candidates in reversed(learned):
            for length in _TABLE_NGRAM_LENGTHS:
                self._predicted[ngram[-length:]] = candidates

    def _children(self, ngram: Ngram, path_probability: float) -> dict[int, float]:
        """Share out a path's probability among the tokens that may follow it."""
        children: defaultdict[int, float] = defaultdict(float)
        left = path_probability
        for start in range(len(ngram)):
            follower = self._follower_in_text.get(ngram[start:])
            if follower is not None:
                children[follower] = left * _TRUST_IN_THE_TEXT[len(ngram) - start - 1]
                left -= children[follower]
                break
        for length in _TABLE_NGRAM_LENGTHS:
            for table in (self._predicted, self._built_in):
                candidates = table.get(ngram[-length:])
                if not candidates:
                    continue
                share = left * _TRUST_IN_A_TABLE
                left -= share
                for token, probability in candidates:
                    children[token] += share * probability
        commonest = self._built_in.get((), ())
        count = math.ceil(_COMMONEST_TOKENS * math.sqrt(left))
        for token, probability in commonest[:count]:
            children[token] += left * probability
        return children


def _extended(ngram: Ngram, token: int) -> Ngram:
    """The n-gram and the token, without the oldest token where it would be longer than any that is looked up."""
    longest = len(_TRUST_IN_THE_TEXT)
    return (*ngram, token)[-longest:]


def _candidates(predictions: Predictions) -> Iterator[Candidates]:
    # In another place, the order of the likeliest tokens is less sure than the model was in this one.
    flattened = np.sqrt(predictions.probabilities.astype(np.float32))
    flattened /= np.maximum(flattened.sum(axis=1, keepdims=True), 1)
    for tokens, probabilities in zip(predictions.tokens.tolist(), flattened.tolist(), strict=True):
        yield list(zip(tokens, probabilities, strict=True))
