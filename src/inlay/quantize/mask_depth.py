"""Fit the attention masks that the rewrite step tamed to the scores that calibration saw."""

from collections.abc import Sequence

from inlay.graph.encodings import Range
from inlay.graph.values import name_of
from inlay.quantize.encodings import MASK_MARGIN, with_headroom
from inlay.rewrite.masks import Mask


def fit_masks(masks: Sequence[Mask], ranges: dict[str, Range]) -> dict[str, Range]:
    """Make each mask just deep enough for the scores that it meets. Returns the ranges that get no headroom.

    The ranges are worked out, not measured, as the samples may not mask anything.
    """
    exact: dict[str, Range] = {}
    for mask in masks:
        spans = {value: with_headroom(ranges[name_of(value)].union(Range(0, 0))) for value in mask.gains}
        scores = {value for value in spans if any(node.op_type == "Softmax" for node in value.consumers())}
        depth = max((spans[value].high - spans[value].low + MASK_MARGIN) / mask.gains[value] for value in scores)
        mask.set_depth(depth)
        for value, (low, high) in spans.items():
            reach = depth * mask.gains[value]
            span = Range(low - reach, high + reach)
            if value in scores:  # Where the float mask swallowed the score, all masked scores saturate alike.
                span = Range(low - (MASK_MARGIN if mask.swallows else reach), high)
            exact[name_of(value)] = span.union(exact.get(name_of(value), span))
        for value in mask.switches:
            ranges[name_of(value)] = ranges[name_of(value)].union(Range(-1, 1))
    ranges.update(exact)
    return exact
