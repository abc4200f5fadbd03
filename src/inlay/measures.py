"""A task's own measure of a bundle against its float model, such as how often both give the same label."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from inlay.graph.arrays import Array

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Outcome:
    """The agreement on one item. An item may hold several things to agree on, such as boxes, or none."""

    agreed: float
    total: int
    # These are the disagreements in which the float model could hardly tell either.
    near_ties: int
    # This is a smooth and roughly additive distance, because a few items show no disagreement until it is too late.
    loss: float


class Measure(ABC):
    """How a task compares two models' answers.

    A value of at least `good` is good, and one below `wrong` is wrong. The precision `auto` may spend `allowed_loss`,
    with which unseen items should be good too. Items can agree by luck, but not with more than `doubtful_loss`.
    """

    metric: ClassVar[str]
    good: ClassVar[float]
    wrong: ClassVar[float]
    allowed_loss: ClassVar[float]
    doubtful_loss: ClassVar[float]

    @abstractmethod
    def read(self, inputs: Arrays, outputs: Arrays) -> Any:
        """What the outputs say of one item, such as a probability for each label."""

    @abstractmethod
    def compare(self, ours: Sequence[Any], expected: Sequence[Any]) -> list[Outcome]:
        """Each item's outcome, from its two readings."""

    def to_keep(self, reading: Any) -> Any:
        """As much of a reading as `compare` needs, as a tally keeps that of every item."""
        return reading

    def loss_to_spend(self, items: int) -> float:
        """What `auto` may lose, if it judges by so many items."""
        return self.allowed_loss

    def is_luck(self, ours: Sequence[Any], expected: Sequence[Any]) -> bool:
        """Whether errors of this size would change too many answers among other items, though they kept these."""
        return False

    def without_noise(self, ours: Arrays, expected: Arrays) -> Arrays:
        """Our outputs, with the expected values wherever the least rounding moves them far and no answer reads them."""
        return ours

    def value(self, outcomes: Sequence[Outcome], *, forgives_ties: bool = False) -> float | None:
        """The fraction of things that were agreed on, or None if there was nothing to agree on."""
        total = sum(outcome.total for outcome in outcomes)
        if not total:
            return None
        if forgives_ties:
            return sum(outcome.agreed + outcome.near_ties for outcome in outcomes) / total
        return sum(outcome.agreed for outcome in outcomes) / total

    def loss(self, outcomes: Sequence[Outcome]) -> float:
        return statistics.fmean(outcome.loss for outcome in outcomes)

    def spelled(self, value: float) -> str:
        """The value as a percentage, which is never rounded up to 100."""
        if value == 1:
            return "100%"
        return f"{min(value, 0.999):.1%}"


class Tally:
    """The readings of a bundle and of its float model, item by item."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.ours: list[Any] = []
        self.expected: list[Any] = []

    def add(self, inputs: Arrays, ours: Arrays, expected: Arrays) -> None:
        measure = self.measure
        self.ours.append(measure.to_keep(measure.read(inputs, finite(ours))))
        self.expected.append(measure.to_keep(measure.read(inputs, expected)))

    def outcomes(self) -> list[Outcome]:
        return self.measure.compare(self.ours, self.expected)


def finite(outputs: Arrays) -> Arrays:
    """An output that is not finite is reported from its decibels. For a measure it only has to differ."""
    return {name: np.nan_to_num(array, posinf=1e4, neginf=-1e4) for name, array in outputs.items()}


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Where two lists of tokens part, which is at the end of the shorter if it is the start of the longer."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
