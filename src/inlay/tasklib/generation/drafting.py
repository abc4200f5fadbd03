"""Speculative decoding: check a tree of guesses in one step, and keep those that come true."""

from collections.abc import Sequence

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.predictions import likeliest
from inlay.tasklib.generation.ngrams import NgramProposer, NgramTable
from inlay.tasklib.generation.sequence import CheckedTree, TokenSequence


class Drafter:
    """Stands in for a sequence's `decode`.

    Its caller still chooses each token from that token's own logits, so the answer is the one that plain decoding
    gives, however it is sampled.
    """

    def __init__(self, sequence: TokenSequence, ngrams: NgramTable, prompt: Sequence[int]) -> None:
        self._sequence = sequence
        self._proposer = NgramProposer(ngrams, prompt)
        self._checked: CheckedTree | None = None
        # The nodes of the checked tree are found by their parent and their token.
        self._nodes: dict[tuple[int, int], int] = {}
        self._last_accepted = 0

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        self._proposer.append(token)
        if self._checked and (self._last_accepted, token) in self._nodes:
            self._last_accepted = self._nodes[self._last_accepted, token]
            return self._sequence.accept(self._checked, self._last_accepted)

        tree = self._proposer.tree(self._sequence.draft_length, self._sequence.room_in_context)
        self._nodes = {}
        for node, parent in enumerate(tree.parents):
            self._nodes[parent, tree.tokens[node]] = node
        self._last_accepted = 0
        if len(tree.tokens) == 1:
            # With nothing to check, the smaller graph will do.
            logits = self._sequence.decode(token)
            if np.isfinite(logits).all():
                self._proposer.learn(likeliest(logits))
            return logits

        self._checked = self._sequence.check(tree)
        if self._checked.logits.dtype.kind == "f" and not np.isfinite(self._checked.logits).all():
            # One guess that overflows spoils the whole tree, though the answer may never hold it.
            self._checked = None
            return self._sequence.decode(token)
        self._proposer.learn(likeliest(self._checked.logits, self._checked.scale))
        return self._sequence.accept(self._checked, 0)
