"""A decoder's float weights, in the forms in which they are rounded."""

from abc import ABC, abstractmethod

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix, as_floats
from inlay.models.decoder import HEAD_WEIGHT
from inlay.models.folding import FoldedWeights
from inlay.models.layer import Layer
from inlay.models.rotation import Rotation


class ConditionedWeights(ABC):
    """A decoder's float weights, in the form in which a back end rounds them. They give the model's own logits."""

    def __init__(self, folded: FoldedWeights) -> None:
        self.folded = folded
        self.config = folded.config

    def rope_tables(self, length: int) -> list[tuple[Floats, Floats]]:
        """Each RoPE's tables, as a text of this length uses them."""
        return [rope.tables(length) for rope, _ in self.config.ropes]

    def positions(self, context_length: int) -> Floats | None:
        return self.folded.positions(context_length)

    @abstractmethod
    def embedding(self) -> Matrix: ...

    @abstractmethod
    def layer(self, index: int, factors: Floats | None) -> Layer:
        """`factors` are those that the back end's quantizer chose for the layer by calibration, once it has."""

    @abstractmethod
    def head(self) -> dict[str, Floats]:
        """The weights that the head's graph reads, by their names."""


class NpuWeights(ConditionedWeights):
    """The stream is rotated, the norms have no scales, and each block is equalized. A layer's factors are the peaks by
    which the channels of its states are balanced."""

    def __init__(self, folded: FoldedWeights) -> None:
        super().__init__(folded)
        self._rotation = Rotation(self.config.hidden_size)

    @staticmethod
    def into_stream(rows: Floats) -> Floats:
        """Take rows from the model's own space into that of the rotated stream."""
        return Rotation(rows.shape[-1])(rows)

    def embedding(self) -> Floats:
        return self._rotation.in_place(as_floats(self.folded.embedding()))

    def positions(self, context_length: int) -> Floats | None:
        table = self.folded.positions(context_length)
        if table is None:
            return None
        return self._rotation.in_place(table)

    def layer(self, index: int, factors: Floats | None) -> Layer:
        layer = self.folded.layer(index)
        spec = self.config.specs[index]
        for block in spec.blocks:
            block.rotate(layer, self._rotation)
            block.fold_query_scale(layer, spec)
            block.equalize(layer, spec)
        if factors is not None:
            spec.mixer.balance_states(layer, spec, factors)
        return layer

    def head(self) -> dict[str, Floats]:
        head = as_floats(self.folded.head())
        vectors = self.folded.after_the_head(head)
        head = self._rotation.fold_into_reader(head, self.folded.final_norm())
        return {HEAD_WEIGHT: np.ascontiguousarray(head.T), **vectors}
