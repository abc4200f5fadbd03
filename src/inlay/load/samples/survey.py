"""Look through samples for what would mislead: that they do not vary, or that one is unlike the others."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from inlay.graph.ranges import Range
from inlay.load.samples.dataset import Samples

# A sample that is so many times as loud as the others takes four of their bits.
_ODD_FACTOR = 16


@dataclass
class Survey:
    sha256: str
    # Each float input has a range.
    ranges: dict[str, Range]
    # If the samples can prove nothing, this says why.
    flaw: str | None
    # If one sample is far louder than the others, this sentence names it.
    odd_sample: str | None
    is_made_up: bool

    @classmethod
    def of(cls, samples: Samples) -> Survey:
        whole = hashlib.sha256()
        distinct = set()
        extremes: dict[str, list[Range]] = {}
        for sample in samples:
            digest = hashlib.sha256()
            for name, array in sample.items():
                content = array.tobytes()
                whole.update(content)
                digest.update(content)
                if array.dtype.kind == "f" and array.size:
                    span = Range(float(array.min()), float(array.max()))
                    extremes.setdefault(name, []).append(span)
            distinct.add(digest.digest())

        ranges = {}
        odd_sample = None
        for name, spans in extremes.items():
            ranges[name] = functools.reduce(Range.union, spans)
            if odd_sample is None:
                odd_sample = _odd_sample(name, spans, samples.name)
        return cls(whole.hexdigest(), ranges, _flaw(samples, len(distinct)), odd_sample, samples.is_made_up)


def _flaw(samples: Samples, distinct_count: int) -> str | None:
    if samples.is_made_up:
        return "The only sample was made up"
    if distinct_count != 1:
        return None
    if samples.count == 1:
        return f"{samples.name} has only one sample"
    return f"The samples of {samples.name} do not vary"


def _odd_sample(name: str, spans: Sequence[Range], where: str) -> str | None:
    if len(spans) < 3:
        return None
    peaks = []
    for index, (low, high) in enumerate(spans):
        peaks.append((max(-low, high), index))
    peaks.sort()
    peak, index = peaks.pop()
    # Up to a tenth may be odd together. Data that is quiet at times, as speech is, has more loud samples than that.
    may_be_odd = len(spans) // 10
    usual, _ = peaks[-1 - may_be_odd]
    if not usual or peak < _ODD_FACTOR * usual:
        return None
    return (
        f'Sample {index} of {where} reaches {peak:.3g} in "{name}", and most others {usual:.3g} at most; '
        "check its preprocessing, or leave it out."
    )
