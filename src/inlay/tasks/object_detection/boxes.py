"""Boxes, judged by how many of float's confident ones are found again."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Outcome
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.prediction.head import AnswersInGraph, Head, output_labels
from inlay.tasklib.prediction.masks import decoded, polygon
from inlay.tasks.object_detection.detections import FAINT, LIKELY, Detections, iou, outcome
from inlay.tasks.object_detection.in_graph import DetectionsInGraph, in_pixels_in_graph

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

# The mAP counts boxes from this score up.
_LEAST_FOR_MAP = 0.001
_NEAR_THE_LAST = 0.05


class Boxes(Head, AnswersInGraph):
    """What detectors have in common. Each kind reads its own outputs."""

    metric = "box agreement"
    good = 0.9
    wrong = 0.6
    allowed_loss = 0.005
    doubtful_loss = 0.125
    labelled_metric = "mAP"

    labels: tuple[str, ...]
    # An answer has the boxes from this score up.
    least_score: float = LIKELY

    @property
    def least_read(self) -> float:
        """A reading has fainter boxes than an answer, by which one that is just above the limit is matched."""
        return min(self.least_score, FAINT / 2)

    def for_labels(self) -> Self:
        return self.model_copy(update={"least_score": _LEAST_FOR_MAP})

    def is_in_the_photo(self, item: Item, corners: Array) -> Array:
        """Which boxes to give. They are in the photo's pixels, and may reach beyond it."""
        return np.ones(len(corners), bool)

    def limited(self, item: Item, points: Array) -> Array:
        """Points, as pairs of x and y along the last axis, moved into the photo."""
        if item.size is None:
            return points
        moved: Array = points.clip(0, np.resize(item.size, points.shape[-1]))
        return moved

    def answer(self, item: Item, reading: Detections) -> dict[str, Any]:
        corners = _in_pixels(item, reading.corners)
        is_given = (reading.scores >= self.least_score) & self.is_in_the_photo(item, corners)
        corners = self.limited(item, corners)
        boxes = []
        for index in np.argsort(-reading.scores, kind="stable"):
            if not is_given[index]:
                continue
            label = self.labels[reading.labels[index]]
            box = {"label": label, "score": float(reading.scores[index]), "box": corners[index].tolist()}
            if reading.keypoints is not None:
                points, scores = np.split(reading.keypoints[index], [2], axis=1)
                box["keypoints"] = np.hstack([self.limited(item, _in_pixels(item, points)), scores]).tolist()
            if reading.masks is not None:
                mask = decoded(reading.masks[index])
                outline = _in_pixels(item, polygon(mask) / mask.shape[::-1])
                box["mask"] = self.limited(item, outline).round(2).tolist()
            boxes.append(box)
        return {"boxes": boxes}

    @abstractmethod
    def read_in_graph(self, item: ItemInGraph, outputs: Mapping[str, Expr]) -> DetectionsInGraph:
        """The boxes that the answer has."""

    def limited_in_graph(self, item: ItemInGraph, points: Expr) -> Expr:
        """Points, each an x and a y along the last axis, moved into the photo."""
        _, size = item.region_and_size
        return points.clip(0, size)

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        found = self.read_in_graph(item, outputs)
        count = found.scores.size(0)
        corners = self.limited_in_graph(item, in_pixels_in_graph(item, found.corners.reshape(count, 2, 2)))
        output_labels(host, self.labels, found.labels, "found", "Each box's label, from the best.")
        host.output("scores", found.scores, ["found"], f"Their scores, from {self.least_score:g} up.")
        meaning = "Their left, top, right and bottom, in the photo's pixels."
        host.output("boxes", corners.reshape(count, 4), ["found", 4], meaning)
        if found.keypoints is not None:
            points = self.limited_in_graph(item, in_pixels_in_graph(item, found.keypoints[:, :, :2]))
            keypoints = host.concat([points, found.keypoints[:, :, 2:]], 2)
            host.output("keypoints", keypoints, ["found", "points", 3], "An x, a y and a score for each point.")
        if found.masks is not None:
            meaning = "Each box's mask, at the size of the model's input."
            host.output("masks", found.masks, ["found", "mask_height", "mask_width"], meaning)
            meaning = "The left, top, right and bottom of the masks, in the photo's pixels. They may pass its edges."
            host.output("mask_region", item.region_and_size[0], [4], meaning, is_steady=True)

    def compare(self, ours: Sequence[Detections], expected: Sequence[Detections]) -> list[Outcome]:
        return [outcome(mine, theirs) for mine, theirs in zip(ours, expected, strict=True)]


def _in_pixels(item: Item, fractions: Array) -> Array:
    """Pairs of x and y along the last axis, from shares of the model's input to the photo's pixels."""
    left, top, right, bottom = item.region
    count = fractions.shape[-1]
    pixels: Array = fractions * np.resize([right - left, bottom - top], count) + np.resize([left, top], count)
    return pixels


def in_expected_order(ours: Array, expected: Array, our_boxes: Detections, expected_boxes: Detections) -> Array:
    """Our rows, each where the expected one that it fits best stands. Both `Detections` have a box for every row.

    The least rounding changes which faint boxes are listed at all, so for those the expected rows stay.
    """
    rows = np.array(expected)
    least_score = LIKELY
    if len(rows) > 1:  # A list that is full may have lost any box whose score is near that of its last.
        least_score = max(LIKELY, expected_boxes.scores.min() + _NEAR_THE_LAST)
    counted = np.flatnonzero(expected_boxes.scores >= least_score)
    has_same_label = expected_boxes.labels[counted, None] == our_boxes.labels
    fits = iou(expected_boxes.corners[counted], our_boxes.corners) + has_same_label / 2
    rows[counted] = ours[np.nan_to_num(fits).argmax(axis=1)]
    return rows
