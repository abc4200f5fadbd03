"""What detectors have in common after their networks, in standard operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.modalities.photos.resampling import Stretch, resized

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr


class DetectionsInGraph(NamedTuple):
    """`Detections` as tensors, with the best first. The masks are [boxes, height, width]."""

    labels: Expr
    scores: Expr
    corners: Expr
    keypoints: Expr | None = None
    masks: Expr | None = None

    def only(self, is_kept: Expr) -> DetectionsInGraph:
        places = is_kept.nonzero()
        fields = {name: field[places] for name, field in self._asdict().items() if field is not None}
        return DetectionsInGraph(**fields)


def best_first(scores: Expr, least_score: float, most_boxes: int | Expr) -> Expr:
    """The places of the best scores that are high enough."""
    best, places = scores.top(most_boxes)
    return places[best >= least_score]


def corners_in_graph(centres_and_sizes: Expr) -> Expr:
    numbers = centres_and_sizes.astype(np.float64)
    centres = numbers[:, :2]
    halves = numbers[:, 2:4] / 2
    return numbers.graph.concat([centres - halves, centres + halves], 1)


def in_pixels_in_graph(item: ItemInGraph, fractions: Expr) -> Expr:
    """Points, each an x and a y along the last axis, from shares of the model's input to the photo's pixels."""
    region, _ = item.region_and_size
    return fractions * (region[2:] - region[:2]) + region[:2]


def unsuppressed(corners: Expr, labels: Expr, label_count: int, most_iou: float, most_boxes: int) -> Expr:
    """Of boxes that are sorted with the best first, the places of those that stay."""
    graph = corners.graph
    count = labels.size(0)
    # Ranks stand in for the scores, of which a quantized model gives many equal ones.
    ranks = (count - count.arange()).astype(np.float32)
    by_label = ranks.where(labels.equals(np.arange(label_count)[:, None]), 0)
    boxes = corners.astype(np.float32)[None]
    chosen = boxes.op("NonMaxSuppression", by_label[None], graph.sizes(most_boxes), [most_iou], [0], gives=np.int64)
    places = chosen[:, 2]
    _, order = ranks[places].top(most_boxes)
    return places[order]


def masks_in_graph(prototypes: Expr, coefficients: Expr, corners: Expr, size: tuple[int, int]) -> Expr:
    """Each box's mask, at this width and height."""
    graph = prototypes.graph
    width, height = size
    columns = graph.tensor(np.arange(width), np.float64)
    rows = graph.tensor(np.arange(height), np.float64)
    across = Stretch(columns.like(0), prototypes.size(2).astype(np.float64), columns.like(width), columns)
    down = Stretch(rows.like(0), prototypes.size(1).astype(np.float64), rows.like(height), rows)
    # A mask of zeros goes first, so that no step meets an empty tensor.
    sums = coefficients.pad([1, 0], [0, 0]) @ prototypes.reshape(prototypes.size(0), -1)
    logits = resized(sums.reshape(-1, prototypes.size(1), prototypes.size(2)), across, down, "bilinear")
    is_set = (logits > 0)[1:]

    left, top, right, bottom = (corners[:, side, None, None] * size[side % 2] for side in range(4))
    rows = rows[:, None]
    return is_set & ((columns >= left) & (columns < right)) & ((rows >= top) & (rows < bottom))
