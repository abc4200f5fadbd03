"""Fit the attention masks that the rewrite step tamed to the scores that calibration saw."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.graph.ranges import Range
from inlay.graph.values import made_by, name_of, operand
from inlay.quantize.encodings import MASK_MARGIN, with_headroom
from inlay.rewrite.masks import Mask


def fit_masks(masks: Sequence[Mask], ranges: dict[str, Range]) -> dict[str, Range]:
    """Make each mask just deep enough for the scores that it meets. Returns the ranges that get no headroom.

    The ranges are worked out, not measured, as the samples may not mask anything.
    """
    exact: dict[str, Range] = {}
    for mask in masks:
        for name, span in _fit_mask(mask, ranges).items():
            exact[name] = span.union(exact.get(name, span))
        for value in mask.switches:
            ranges[name_of(value)] = ranges[name_of(value)].union(Range(-1, 1))
    ranges.update(exact)
    return exact


def make_room_for_floors(graph: ir.Graph, ranges: dict[str, Range]) -> None:
    """A softmax may read scores of which a Where has put the hidden ones below their row's least.

    That floor must be within range even if the samples hide nothing.
    """
    for node in graph:
        if node.op_type != "Where" or not _holds_scores(node.outputs[0]):
            continue
        floor = operand(node, 2)
        addition = made_by(floor, "Add")
        if addition is not None and made_by(operand(addition), "ReduceMin") and floor.name in ranges:
            name = name_of(node.outputs[0])
            ranges[name] = ranges[name].union(ranges[name_of(floor)])


def _fit_mask(mask: Mask, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Set the mask's depth, and return the range of each tensor that carries it."""
    open_ranges = {}
    needed_depths = []
    for value, gain in mask.gains.items():
        span = with_headroom(ranges[name_of(value)].union(Range(0, 0)))
        open_ranges[value] = span
        if _holds_scores(value):
            needed_depths.append((span.high - span.low + MASK_MARGIN) / gain)
    depth = max(needed_depths)
    mask.set_depth(depth)

    masked_ranges = {}
    for value, (low, high) in open_ranges.items():
        reach = depth * mask.gains[value]
        if not _holds_scores(value):
            span = Range(low - reach, high + reach)
        elif mask.swallows:
            # Where the float mask swallowed the score, all masked scores saturate alike.
            span = Range(low - MASK_MARGIN, high)
        else:
            span = Range(low - reach, high)
        masked_ranges[name_of(value)] = span
    return masked_ranges


def _holds_scores(value: ir.Value) -> bool:
    return any(node.op_type == "Softmax" for node in value.consumers())
