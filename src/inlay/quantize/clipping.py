"""Choose the range that 8 bits hold of a tensor: the one with the least squared error, clipping and rounding together.

A tensor's extremes are rare, and a range that reaches them leaves few steps for all its other values. At 16 bits there
are steps to spare, so those ranges stay the extremes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.operators import clamp_limits, has_weights, silu_input
from inlay.graph.ranges import Range
from inlay.graph.values import attribute, dims, is_static, name_of, node_outputs, operands, results
from inlay.graph.whole_numbers import whole_number_tensors

# A sample is read as the extremes of so many blocks. Few values are clipped, so a block seldom holds two of them.
_BLOCK_COUNTS = range(2048, 63, -1)
# Of all the samples' blocks, so many of the most extreme are kept at each end.
_KEPT = 4096
_FRACTIONS = np.geomspace(1, 1 / 16, 33)
_STEPS = 255
# The results of these operators hang on their operand's largest values alone.
_READ_EXTREMES = ("ArgMax", "ArgMin", "GlobalMaxPool", "LogSoftmax", "ReduceMax", "ReduceMin", "Softmax", "TopK")
# These average the errors of rounding away, and not those of clipping, which all have one sign.
_AVERAGES = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
# Outside these ranges, each function is flat to a small part of an 8-bit step.
_FLAT_BEYOND = {
    "Gelu": Range(-3.5, math.inf),
    "HardSwish": Range(-3, math.inf),
    "Sigmoid": Range(-8, 8),
    "Tanh": Range(-4, 4),
}
_UNBOUNDED = Range(-math.inf, math.inf)


def block_count(value: ir.Value) -> int | None:
    """Into how many blocks the tensor is cut, if it can be cut into enough."""
    if not is_static(value):
        return None
    size = math.prod(dims(value))
    if 0 < size < _BLOCK_COUNTS[0]:
        return size
    for count in _BLOCK_COUNTS:
        if size and size % count == 0:
            return count
    return None


def _no_values() -> Floats:
    return np.zeros(0, np.float32)


@dataclass
class Tails:
    """The most extreme values that a tensor has had, and how many values it has had in all."""

    lowest: Floats = field(default_factory=_no_values)
    highest: Floats = field(default_factory=_no_values)
    count: int = 0

    def add(self, other: Tails) -> None:
        self.lowest = -_largest(-np.concatenate([self.lowest, other.lowest]))
        self.highest = _largest(np.concatenate([self.highest, other.highest]))
        self.count += other.count

    def least_error_range(self, useful: Range) -> Range:
        """What lies beyond the `useful` range makes no difference to the tensor's readers."""
        depths, depth_errors = _ends(-self.lowest.clip(*useful))
        heights, height_errors = _ends(self.highest.clip(*useful))
        steps = (depths[:, None] + heights) / _STEPS
        errors = self.count * np.square(steps) / 12 + depth_errors[:, None] + height_errors
        depth, height = np.unravel_index(errors.argmin(), errors.shape)
        return Range(-float(depths[depth]), float(heights[height]))


def _largest(values: Floats) -> Floats:
    if len(values) <= _KEPT:
        return values
    return np.partition(values, -_KEPT)[-_KEPT:]


def _ends(tail: Floats) -> tuple[Floats, Floats]:
    """The places above 0 where the range might end, and the squared error of clipping the tail at each."""
    peak = max(float(tail.max()), 0)
    ends = peak * _FRACTIONS
    # Nothing is known of the values below the tail.
    ends = ends[ends >= min(float(tail.min()), peak)]
    excess = (tail - ends[:, None]).clip(min=0)
    return ends, np.square(excess).sum(axis=1)


def clippable_tensors(graph: ir.Graph) -> set[str]:
    """The tensors that only further layers read, whose weights average a rare error away.

    After the last layer the rare values are the answer, as the one high score of a detector is.
    """
    whole_numbers = whole_number_tensors(graph)
    unclipped = set(graph.outputs)
    clippable = set()
    for node in reversed(graph):
        made = results(node)
        for value in made:
            if all(reader.op_type in _AVERAGES for reader in value.consumers()):
                unclipped.add(value)
        if node.op_type in _READ_EXTREMES or (not has_weights(node) and not unclipped.isdisjoint(made)):
            unclipped.update(operands(node))
        for value in made:
            if value not in unclipped and value.name not in whole_numbers:
                clippable.add(name_of(value))
    return clippable


def clipped_ranges(graph: ir.Graph, ranges: Mapping[str, Range], tails: Mapping[str, Tails]) -> dict[str, Range]:
    """The 8-bit range of each of a node's results. One with no `tails` loses only what none of its readers needs."""
    clipped = {}
    for value in node_outputs(graph):
        name = name_of(value)
        if name in tails:
            clipped[name] = tails[name].least_error_range(_useful_range(value))
        elif name in ranges:
            low, high = np.clip(ranges[name], *_useful_range(value))
            clipped[name] = Range(float(low), float(high))
    return clipped


def _useful_range(value: ir.Value) -> Range:
    """The range beyond which no reader's 8-bit result changes."""
    ranges = [_range_read_by(reader, value) for reader in value.consumers()]
    if value.is_graph_output() or not ranges:
        return _UNBOUNDED
    return functools.reduce(Range.union, ranges)


def _range_read_by(reader: ir.Node, value: ir.Value) -> Range:
    if limits := clamp_limits(reader):
        return Range(*limits)
    if reader.op_type in _FLAT_BEYOND:
        return _FLAT_BEYOND[reader.op_type]
    if silu_input(reader) is value:
        return Range(_FLAT_BEYOND["Sigmoid"].low, math.inf)
    if reader.op_type == "HardSigmoid" and (slope := attribute(reader, "alpha", 0.2)) > 0:
        offset = attribute(reader, "beta", 0.5)
        return Range(-offset / slope, (1 - offset) / slope)
    return _UNBOUNDED
