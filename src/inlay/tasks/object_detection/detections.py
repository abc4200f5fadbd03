"""What any detector finds in a photo, and how far two detectors agree on it."""

from typing import NamedTuple

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Outcome
from inlay.tasklib.prediction.masks import RunLengths, mask_ious

# A box of ours is no invention if float has one there with at least this score.
FAINT = 0.3
# A box of float's is found again by one of ours with at least this score.
LIKELY = 0.5
# Both models must find a box that has this score in one of them.
CONFIDENT = 0.7
# Two boxes, or two masks, are the same from this IoU up. Boxes lie on the same thing from the second.
LEAST_IOU = 0.8
_LOOSE_IOU = 0.5
# Keypoints that lie this share of their box's diagonal from float's, on average, are as far off as that least IoU.
_FURTHEST_KEYPOINTS = 0.05


class Detections(NamedTuple):
    labels: Array
    scores: Array
    # These are each box's left, top, right and bottom, from 0 to 1.
    corners: Array
    # These are [boxes, points, 3]: an x and a y from 0 to 1, and a score.
    keypoints: Array | None = None
    # Each has the size of the model's input.
    masks: list[RunLengths] | None = None


def iou(boxes: Array, others: Array) -> Array:
    """The intersection over the union, of each of the `boxes` with each of the `others`."""
    top_left = np.maximum(boxes[:, None, :2], others[:, :2])
    bottom_right = np.minimum(boxes[:, None, 2:], others[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(axis=-1)
    union = _areas(boxes)[:, None] + _areas(others) - intersection
    ratios: Array = intersection / np.maximum(union, 1e-12)
    return ratios


def _areas(boxes: Array) -> Array:
    areas: Array = (boxes[:, 2:] - boxes[:, :2]).prod(axis=-1)
    return areas


def corners_of(centres_and_sizes: Array) -> Array:
    centres, sizes = np.split(centres_and_sizes.astype(np.float64), 2, axis=1)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def suppress(corners: Array, scores: Array, labels: Array, most_iou: float, most_boxes: int) -> Array:
    """Non-maximum suppression within each label. Returns the indices of the boxes that stay, the best first."""
    waiting = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    while len(waiting) and len(kept) < most_boxes:
        best = waiting[0]
        kept.append(best)
        waiting = waiting[1:]
        overlaps = iou(corners[best : best + 1], corners[waiting])[0] > most_iou
        waiting = waiting[~(overlaps & (labels[waiting] == labels[best]))]
    return np.array(kept, int)


def outcome(ours: Detections, expected: Detections) -> Outcome:
    """Boxes are paired by their IoU, as their order may change with the least noise."""
    # These matrices have a row for each of float's boxes, and a column for each of ours.
    has_same_label = expected.labels[:, None] == ours.labels
    ious = iou(expected.corners, ours.corners) * has_same_label
    likeness = np.minimum(ious, _likeness_of_details(ours, expected))
    is_match = likeness >= LEAST_IOU

    confident = np.flatnonzero(expected.scores >= CONFIDENT)
    is_unpaired = ours.scores >= LIKELY
    found = 0
    for index in confident:
        if (is_match[index] & is_unpaired).any():
            closest = (likeness[index] * is_unpaired).argmax()
            is_unpaired[closest] = False
            found += 1

    # A box of ours that only fits one of float's badly has counted already.
    has_counterpart = (ious[expected.scores >= FAINT] >= _LOOSE_IOU).any(axis=0)
    invented = int(((ours.scores >= CONFIDENT) & ~has_counterpart).sum())

    distances = np.square(1 - likeness) + np.square(expected.scores[:, None] - ours.scores)
    nearest = distances.min(axis=1, initial=1)
    losses = np.concatenate([nearest[expected.scores >= LIKELY], np.ones(invented)])
    loss = 0.0
    if len(losses):
        loss = float(losses.mean())
    return Outcome(agreed=found, total=len(confident) + invented, near_ties=0, loss=loss)


def _likeness_of_details(ours: Detections, expected: Detections) -> Array | float:
    """How alike the masks or the keypoints of each pair of boxes are, on the scale of an IoU."""
    if ours.masks is not None and expected.masks is not None:
        return mask_ious(expected.masks, ours.masks)
    if ours.keypoints is None or expected.keypoints is None:
        return 1.0
    # A point that is out of sight may lie anywhere, so each counts by its score.
    weights = expected.keypoints[:, None, :, 2]
    gaps = np.linalg.norm(expected.keypoints[:, None, :, :2] - ours.keypoints[:, :, :2], axis=-1)
    mean_gaps = (gaps * weights).sum(axis=-1) / np.maximum(weights.sum(axis=-1), 1e-6)
    diagonals = np.linalg.norm(expected.corners[:, 2:] - expected.corners[:, :2], axis=-1, keepdims=True)
    shares = mean_gaps / np.maximum(diagonals, 1e-6)
    likeness: Array = (1 - (1 - LEAST_IOU) * shares / _FURTHEST_KEYPOINTS).clip(min=0)
    return likeness
