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
    """Of one item. It may hold several things to agree on, such as boxes, or none."""

    agreed: float
    total: int
    near_ties: int  # disagreements where the float model could hardly tell either
    loss: float  # A smooth and roughly additive distance, as a few items show no disagreement until it is too late.


class Measure(ABC):
    metric: ClassVar[str]
    good: ClassVar[float]  # the least value that is good
    wrong: ClassVar[float]  # the value below which the bundle is wrong
    allowed_loss: ClassVar[float]  # what `auto` may spend

    @abstractmethod
    def read(self, inputs: Arrays, outputs: Arrays) -> Any:
        """What the outputs say of one item, such as a probability for each label."""

    @abstractmethod
    def compare(self, ours: Sequence[Any], expected: Sequence[Any]) -> list[Outcome]:
        """Each item's outcome, from its two readings."""

    def without_noise(self, ours: Arrays, expected: Arrays) -> Arrays:
        """Our outputs, with the expected values wherever the least rounding moves them far and no answer reads them."""
        return ours

    def value(self, outcomes: Sequence[Outcome], *, forgives_ties: bool = False) -> float | None:
        """None if there was nothing to agree on."""
        total = sum(each.total for each in outcomes)
        return sum(each.agreed + forgives_ties * each.near_ties for each in outcomes) / total if total else None

    def loss(self, outcomes: Sequence[Outcome]) -> float:
        return statistics.fmean(each.loss for each in outcomes)

    def spelled(self, value: float) -> str:
        return "100%" if value == 1 else f"{min(value, 0.999):.1%}"


class Tally:
    """The readings of a bundle and of its float model, item by item."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.ours: list[Any] = []
        self.expected: list[Any] = []

    def add(self, inputs: Arrays, ours: Arrays, expected: Arrays) -> None:
        # An output that is not finite is reported from its decibels. Here it only has to differ.
        finite = {name: np.nan_to_num(array, posinf=1e4, neginf=-1e4) for name, array in ours.items()}
        self.ours.append(self.measure.read(inputs, finite))
        self.expected.append(self.measure.read(inputs, expected))

    def outcomes(self) -> list[Outcome]:
        return self.measure.compare(self.ours, self.expected)
