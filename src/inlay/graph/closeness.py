"""How close a tensor comes to the one that was expected, summed over any number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array

# This stands for infinity, which JSON cannot hold.
EXACT_DB = 200.0
_HUGE = 1e30


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return EXACT_DB
    ratio = signal / noise
    if ratio > 0:
        return max(min(10 * math.log10(ratio), EXACT_DB), -EXACT_DB)
    return -EXACT_DB


@dataclass
class Closeness:
    """Sums of squares: `signal` of the expected tensors, `power` of our own, and `noise` of their differences."""

    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0
    choices: int = 0
    same_choices: int = 0

    def add(self, ours: Array, expected: Array) -> None:
        if ours.shape != expected.shape:
            # No elements can be paired, so all of the larger tensor counts as error.
            energy = max(_energy(ours), _energy(expected)) or 1
            self.signal += energy
            self.noise += energy
            return

        self._compare_choices(ours, expected)
        ours, expected = _as_finite_vectors(ours, expected)
        error = ours - expected
        self.signal += float(expected @ expected)
        self.power += float(ours @ ours)
        self.noise += float(error @ error)

    @property
    def sqnr_db(self) -> float:
        return round(decibels(self.signal, self.noise), 2)

    @property
    def cosine(self) -> float:
        if not self.signal or not self.power:
            return float(not self.noise)
        twice_the_dot_product = self.signal + self.power - self.noise
        return round(twice_the_dot_product / (2 * math.sqrt(self.signal * self.power)), 6)

    @property
    def top1(self) -> float | None:
        """How often the largest value along the last axis is at the same place. For integers, how many are equal."""
        if not self.choices:
            return None
        return self.same_choices / self.choices

    def _compare_choices(self, ours: Array, expected: Array) -> None:
        if expected.dtype.kind == "f":
            long_axes = [axis for axis, size in enumerate(expected.shape) if size > 1]
            if not long_axes or not expected.size:
                return
            same = ours.argmax(long_axes[-1]) == expected.argmax(long_axes[-1])
        else:
            same = ours == expected
        self.choices += np.size(same)
        self.same_choices += int(np.count_nonzero(same))


def sqnr_db(ours: Array, expected: Array) -> float:
    closeness = Closeness()
    closeness.add(ours, expected)
    return closeness.sqnr_db


def _energy(array: Array) -> float:
    return float(np.square(np.nan_to_num(array), dtype=np.float64).sum())


def _as_finite_vectors(ours: Array, expected: Array) -> tuple[Array, Array]:
    """An infinity or NaN that both tensors have is no signal, and one that only one of them has is a huge error."""
    ours = np.asarray(ours, np.float64).ravel()
    expected = np.asarray(expected, np.float64).ravel()
    if np.isfinite(ours).all() and np.isfinite(expected).all():
        return ours, expected
    kept = np.isfinite(expected) | ~np.isclose(ours, expected, equal_nan=True)
    ours = np.nan_to_num(ours[kept], nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
    expected = np.nan_to_num(expected[kept], nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
    return ours, expected
