"""The one verdict on a bundle, with a sentence that says why, and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

# The verdicts are in order, from the best to the worst.
Verdict = Literal["good", "unchecked", "doubtful", "wrong"]
_NEAREST_THE_CHIP_LAST = ("not run", "cpu", "emulator", "device")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    ran_on: Literal["not run", "cpu", "emulator", "device"] = "not run"
    # The verdict rests on this measure and its value.
    metric: str | None = None
    value: float | None = None
    # This is set only if the value was measured in another place than `ran_on`.
    measured_on: Literal["cpu", "emulator", "device"] | None = None

    @property
    def is_a_fault(self) -> bool:
        return self.verdict in ("doubtful", "wrong")

    def seconded_by(self, other: Judgement | None) -> Judgement:
        """With the word of a further check, which can find a fault and otherwise only adds its sentence."""
        if other is None:
            return self
        if other.is_a_fault:
            return worst([self, other])
        if self.is_a_fault:
            return self
        return replace(self, reason=f"{self.reason} {other.reason}")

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
    return max(judgements, key=lambda judgement: get_args(Verdict).index(judgement.verdict))
