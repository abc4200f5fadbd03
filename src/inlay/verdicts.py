"""The one verdict on a bundle, with a sentence that says why, and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

Verdict = Literal["good", "unchecked", "doubtful", "wrong"]  # from the best to the worst
_NEAREST_THE_CHIP_LAST = ("not run", "cpu", "emulator", "device")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    ran_on: Literal["not run", "cpu", "emulator", "device"] = "not run"
    metric: str | None = None  # the measure that it rests on
    value: float | None = None
    measured_on: Literal["cpu", "emulator", "device"] | None = None  # if the value is from elsewhere than `ran_on`

    @property
    def is_a_fault(self) -> bool:
        return self.verdict in ("doubtful", "wrong")

    def seconded_by(self, other: Judgement | None) -> Judgement:
        """With the word of a further check, which can find a fault and otherwise only adds its sentence."""
        if other is None or other.is_a_fault:
            return worst([self, other or self])
        return self if self.is_a_fault else replace(self, reason=f"{self.reason} {other.reason}")

    def bounded_by(self, findings: Iterable[Judgement]) -> Judgement:
        """No better than any of the findings. Where all are good, each adds its sentence."""
        judgement = self
        for finding in findings:
            if finding.verdict == "good":
                judgement = judgement.seconded_by(finding)
            else:
                judgement = worst([finding, judgement])
        return judgement


def is_as_near_the_chip(place: str, other: str) -> bool:
    """Whether a check in `place` can show all that one in the `other` place can."""
    return _NEAREST_THE_CHIP_LAST.index(place) >= _NEAREST_THE_CHIP_LAST.index(other)


def worst(judgements: Iterable[Judgement]) -> Judgement:
    """The worst of them, and of equally bad ones the first."""
    return max(judgements, key=lambda each: get_args(Verdict).index(each.verdict))
