"""A tree of guessed tokens, and the attention by which one step computes all of its paths."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.models import interface


@dataclass
class TokenTree:
    """Tokens that may follow a text. The first is known to, and each of the others follows an earlier one.

    A token's parent is given by its index, and that of the first token is -1.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> Self:
        return cls(list(tokens), list(range(-1, len(tokens) - 1)))


class TreeAttention:
    """The place of each of a tree's tokens in a window. A token sees itself and its ancestors; padding only itself."""

    def __init__(self, tree: TokenTree, window: int) -> None:
        self._sees = np.eye(window, dtype=bool)
        for node, parent in enumerate(tree.parents[1:], start=1):
            self._sees[node] |= self._sees[parent]
        self.depths: Array = self._sees.sum(axis=1) - 1

    def apply(self, tensors: dict[str, Array]) -> None:
        """Change a chain's inputs: a token gets the RoPE, and the view of the cache, of the one that lies as deep."""
        window = len(self.depths)
        for table in (interface.COS, interface.SIN):
            for name in interface.all_numbered(table, tensors):
                tensors[name] = tensors[name].take(self.depths, axis=2)
        for name in interface.all_numbered(interface.MASK, tensors):
            chain_mask = tensors[name]
            # The first token never sees the last, so that entry has the value which closes a position.
            closed = chain_mask[0, 0, 0, -1]
            mask = chain_mask.reshape(-1, window, chain_mask.shape[-1]).take(self.depths, axis=1)
            within_window = mask[..., -window:][..., self.depths]
            mask[..., -window:] = np.where(self._sees, within_window, closed)
            tensors[name] = mask.reshape(chain_mask.shape)
