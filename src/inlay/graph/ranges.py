"""The range of a tensor's values. Running a bundle needs it, so this file must not import `onnx_ir`."""

from __future__ import annotations

from typing import NamedTuple


class Range(NamedTuple):
    low: float
    high: float

    def union(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))
