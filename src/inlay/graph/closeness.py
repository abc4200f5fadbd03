"""How close a tensor comes to the one that was expected, summed over any number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array

EXACT_DB = 200.0  # stands for infinity, which JSON cannot hold


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return EXACT_DB
    return max(min(10 * math.log10(signal / noise), EXACT_DB), -EXACT_DB) if signal / noise > 0 else -EXACT_DB


@dataclass
class Closeness:
    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0  # of our own tensor
    choices: int = 0
    same_choices: int = 0

    def add(self, ours: Array, expected: Array) -> None:
        if ours.shape != expected.shape:  # Nothing can be paired, so all of both is error.
            size = max(float(np.square(np.nan_to_num(each), dtype=np.float64).sum()) for each in (ours, expected)) or 1
            self.signal += size
            self.noise += size
            return
        if expected.dtype.kind != "f":
            self._count(ours == expected)
        elif axes := [axis for axis, size in enumerate(expected.shape) if size > 1 and expected.size]:
            self._count(ours.argmax(axes[-1]) == expected.argmax(axes[-1]))
        mine, theirs = (np.asarray(each, np.float64).ravel() for each in (ours, expected))
        if not (np.isfinite(mine).all() and np.isfinite(theirs).all()):
            # An infinity or NaN that both have is no signal, and one that only one has is a huge error.
            kept = np.isfinite(theirs) | ~np.isclose(mine, theirs, equal_nan=True)
            mine, theirs = (np.nan_to_num(each[kept], nan=1e30, posinf=1e30, neginf=-1e30) for each in (mine, theirs))
        self.signal += float(theirs @ theirs)
        self.power += float(mine @ mine)
        self.noise += float((mine - theirs) @ (mine - theirs))

    @property
    def sqnr_db(self) -> float:
        return round(decibels(self.signal, self.noise), 2)

    @property
    def cosine(self) -> float:
        if not self.signal or not self.power:
            return float(not self.noise)
        return round((self.signal + self.power - self.noise) / (2 * math.sqrt(self.signal * self.power)), 6)

    @property
    def top1(self) -> float | None:
        """How often the largest value along the last axis is at the same place. For integers, how many are equal."""
        return self.same_choices / self.choices if self.choices else None

    def _count(self, same: Array) -> None:
        self.choices += np.size(same)
        self.same_choices += int(np.count_nonzero(same))


def sqnr_db(ours: Array, expected: Array) -> float:
    closeness = Closeness()
    closeness.add(ours, expected)
    return closeness.sqnr_db
