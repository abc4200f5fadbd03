"""Decode several tokens a step: check a tree of guesses in one pass, and keep those that come true."""

from collections.abc import Sequence

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.predictions import likeliest
from inlay.tasklib.generation.guesses import Guesser, Successors
from inlay.tasklib.generation.sequence import CheckedTree, TokenSequence


class Drafter:
    """Stands in for a sequence's `decode`. Its caller still chooses each token from that token's own logits, so the
    answer is the one that plain decoding gives, however it is sampled."""

    def __init__(self, sequence: TokenSequence, known: Successors, prompt: Sequence[int]) -> None:
        self._sequence = sequence
        self._guesser = Guesser(known, prompt)
        self._checked: CheckedTree | None = None
        self._children: dict[tuple[int, int], int] = {}  # of the checked tree, by parent and token
        self._node = 0

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        self._guesser.append(token)
        if self._checked and (self._node, token) in self._children:
            self._node = self._children[self._node, token]
            return self._sequence.accept(self._checked, self._node)

        tree = self._guesser.tree(self._sequence.draft_length, self._sequence.room_in_context)
        self._children = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        self._node = 0
        if len(tree.tokens) == 1:  # With nothing to check, the smaller graph will do.
            logits = self._sequence.decode(token)
            if np.isfinite(logits).all():
                self._guesser.learn(likeliest(logits))
            return logits
        self._checked = self._sequence.check(tree)
        if self._checked.logits.dtype.kind == "f" and not np.isfinite(self._checked.logits).all():
            # One guess that overflows spoils the whole tree, though the answer may never hold it.
            self._checked = None
            return self._sequence.decode(token)
        self._guesser.learn(likeliest(self._checked.logits, self._checked.scale))
        return self._sequence.accept(self._checked, 0)
