"""One vector for a photo or a text, judged by its cosine with float's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Outcome
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.prediction.head import Head

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

_LEAST_LENGTH = 1e-12


class Vectors(Head):
    metric = "least cosine"
    good = 0.99
    wrong = 0.9
    allowed_loss = 0.0015  # The worst of many unseen items is two or three times as far as the worst of a few.
    doubtful_loss = 0.0375

    def answer(self, item: Item, reading: Array) -> dict[str, Any]:
        return {"embedding": reading.astype(np.float32).tolist()}

    def compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Outcome]:
        outcomes = []
        for mine, theirs in zip(ours, expected, strict=True):
            cosine = float(unit(mine) @ unit(theirs))
            outcomes.append(Outcome(agreed=min(cosine, 1.0), total=1, near_ties=0, loss=max(1 - cosine, 0.0)))
        return outcomes

    def value(self, outcomes: Sequence[Outcome], *, forgives_ties: bool = False) -> float:
        return min(outcome.agreed for outcome in outcomes)

    def loss(self, outcomes: Sequence[Outcome]) -> float:
        return max(outcome.loss for outcome in outcomes)

    def spelled(self, value: float) -> str:
        return f"{value:.4f}"


def unit(vector: Array) -> Array:
    """The vector at a length of 1."""
    doubles = vector.astype(np.float64)
    length = float(np.linalg.norm(doubles))
    scaled: Array = doubles / max(length, _LEAST_LENGTH)
    return scaled


def unit_in_graph(vector: Expr) -> Expr:
    return vector / (vector * vector).sum().op("Sqrt").at_least(_LEAST_LENGTH)


def output_embedding(host: HostGraph, vector: Expr) -> None:
    host.output("embedding", vector, ["dimensions"], "The item's vector.", is_steady=True)
