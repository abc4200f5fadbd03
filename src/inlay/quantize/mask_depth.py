"""Fit the attention masks that the rewrite step tamed to the scores that calibration saw."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.graph.ranges import Range
from inlay.graph.values import name_of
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
