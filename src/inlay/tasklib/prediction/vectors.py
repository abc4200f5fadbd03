"""One vector for a photo or a text, judged by its cosine with float's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Outcome
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.prediction.head import Head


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
    scaled: Array = doubles / max(length, 1e-12)
    return scaled
