"""Look through samples for what would mislead: that they do not vary, or that one is unlike the others."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from inlay.graph.encodings import Range
from inlay.load.samples.dataset import Samples

_ODD_FACTOR = 16  # Such a sample takes four of the others' bits.


@dataclass
class Survey:
    sha256: str
    ranges: dict[str, Range]  # of each float input
    flaw: str | None  # why the samples can prove nothing
    odd_sample: str | None  # a sentence on one that is far louder than the others
    is_made_up: bool

    @classmethod
    def of(cls, samples: Samples) -> Survey:
        whole = hashlib.sha256()
        distinct = set()
        extremes: dict[str, list[Range]] = {}
        for sample in samples:
            digest = hashlib.sha256()
            for name, array in sample.items():
                whole.update(content := array.tobytes())
                digest.update(content)
                if array.dtype.kind == "f" and array.size:
                    extremes.setdefault(name, []).append(Range(float(array.min()), float(array.max())))
            distinct.add(digest.digest())
        flaw = None
        if samples.is_made_up:
            flaw = "The only sample was made up"
        elif len(distinct) == 1:
            flaw = (
                f"{samples.name} has only one sample"
                if samples.count == 1
                else f"The samples of {samples.name} do not vary"
            )
        ranges = {name: functools.reduce(Range.union, spans) for name, spans in extremes.items()}
        odd = (_odd_one(name, spans, samples.name) for name, spans in extremes.items())
        return cls(whole.hexdigest(), ranges, flaw, next(filter(None, odd), None), samples.is_made_up)


def _odd_one(name: str, spans: Sequence[Range], where: str) -> str | None:
    *others, (peak, index) = sorted((max(-low, high), index) for index, (low, high) in enumerate(spans))
    # Up to a tenth may be odd together. Data that is quiet at times, as speech is, has more loud samples than that.
    usual = others[len(others) - 1 - len(spans) // 10][0] if len(others) > 1 else 0
    if not usual or peak < _ODD_FACTOR * usual:
        return None
    return (
        f'Sample {index} of {where} reaches {peak:.3g} in "{name}", and most others {usual:.3g} at most; '
        "check its preprocessing, or leave it out."
    )
