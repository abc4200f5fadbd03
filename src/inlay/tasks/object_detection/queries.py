"""A model of DETR's kind: a label and a box for each of its queries, with no suppression."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.models.image_processors import processor_class
from inlay.load.models.processor_classes import BoxScoring
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE, sigmoid, softmax
from inlay.tasks.object_detection.boxes import Boxes
from inlay.tasks.object_detection.detections import Detections, corners_of
from inlay.tasks.object_detection.in_graph import DetectionsInGraph, best_first, corners_in_graph, in_pixels_in_graph

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr

_JUMPING_FRACTION = 0.05
_LABELS_BY_DEFAULT = 2  # `transformers` saves no `id2label` for these.
# A region that passes the photo's edge by less than this part of a pixel does so only by rounding.
_ROUNDING = 1e-6


class Queries(Boxes):
    logits: str
    boxes: str
    # A last class may stand for "no object", and then the others compete against it.
    has_no_object: bool
    # Where a query may give several boxes, a photo gets at most so many.
    most_boxes: int | None = None

    @classmethod
    def of(cls, model: Described) -> Self:
        logits = model.output(["logits"], 3)
        boxes = model.output(["pred_boxes"], 3)
        if boxes == logits or model.outputs[boxes][-1] != 4:
            raise InputError(f'{model.name} gives no "logits" and "pred_boxes".', "name another --task")
        queries = model.outputs[logits][1] or 0
        classes = model.outputs[logits][2] or 0
        scoring = _scoring(model, classes)
        if scoring == "softmax":
            return cls(logits=logits, boxes=boxes, labels=model.labels(classes - 1), has_no_object=True)
        most_boxes = 100 if scoring == "best 100" else queries
        return cls(logits=logits, boxes=boxes, labels=model.labels(classes), has_no_object=False, most_boxes=most_boxes)

    def read(self, inputs: Arrays, outputs: Arrays) -> Detections:
        scores = self._scores(outputs)
        queries, labels = np.nonzero(scores >= self.least_read)
        if self.most_boxes is not None and len(queries) > self.most_boxes:
            best = np.argsort(-scores[queries, labels], kind="stable")[: self.most_boxes]
            queries = queries[best]
            labels = labels[best]
        corners = corners_of(outputs[self.boxes][0][queries])
        return Detections(labels, scores[queries, labels], corners)

    def _scores(self, outputs: Arrays) -> Array:
        """A score for each query and label."""
        logits = outputs[self.logits][0]
        if self.has_no_object:
            return softmax(logits)[:, :-1]
        return sigmoid(logits)

    def without_noise(self, ours: Arrays, expected: Arrays) -> Arrays:
        """A few of the queries that find nothing jump across the photo with any rounding. A fault moves many more."""
        boxes = np.array(ours[self.boxes])
        errors = np.square(boxes - expected[self.boxes])[0].sum(axis=-1)
        finds_nothing = np.maximum(self._scores(ours), self._scores(expected)).max(axis=-1) < self.least_read
        idle = np.flatnonzero(finds_nothing & np.isfinite(errors))
        furthest_first = idle[np.argsort(-errors[idle])]
        jumped = furthest_first[: int(_JUMPING_FRACTION * len(errors))]
        boxes[0, jumped] = expected[self.boxes][0, jumped]
        return {**ours, self.boxes: boxes}

    def is_in_the_photo(self, item: Item, corners: Array) -> Array:
        """The model has not been trained on borders, so what it finds in one is nothing."""
        if not _has_borders(item):
            return super().is_in_the_photo(item, corners)
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        is_inside: Array = ((centres >= 0) & (centres <= item.size)).all(axis=1)
        return is_inside

    def limited(self, item: Item, points: Array) -> Array:
        """The library lets a box reach beyond the photo."""
        if not _has_borders(item):
            return points
        return super().limited(item, points)

    def read_in_graph(self, item: ItemInGraph, outputs: Mapping[str, Expr]) -> DetectionsInGraph:
        logits = outputs[self.logits][0].astype(np.float64)
        if self.has_no_object:
            scores = logits.op("Softmax")[:, :-1].reshape(-1)
        else:
            scores = logits.op("Sigmoid").reshape(-1)
        places = best_first(scores, self.least_score, self.most_boxes or scores.size(0))
        corners = corners_in_graph(outputs[self.boxes][0])[places / len(self.labels)]
        found = DetectionsInGraph(places.op("Mod", len(self.labels)), scores[places], corners)

        _, size = item.region_and_size
        centres = in_pixels_in_graph(item, (corners[:, :2] + corners[:, 2:]) / 2)
        is_inside = (centres >= 0) & (centres <= size)
        return found.only((is_inside[:, 0] & is_inside[:, 1]) | ~_has_borders_in_graph(item))

    def limited_in_graph(self, item: ItemInGraph, points: Expr) -> Expr:
        return super().limited_in_graph(item, points).where(_has_borders_in_graph(item), points)

    def instructions(self) -> str:
        activation = "a sigmoid"
        if self.has_no_object:
            activation = 'a softmax, whose last class is "no object"'
        limit = ""
        if self.most_boxes:
            limit = f", and at most the best {self.most_boxes}"
        return (
            f"Each query's {json.dumps(self.logits)} become scores by {activation}; "
            f"keep those from {self.least_score:g} up{limit}. "
            f"{json.dumps(self.boxes)} has its centre, width and height, as shares of the input's, with any padding. "
            f"{LABELS_ARE}"
        )


def _has_borders(item: Item) -> bool:
    if item.size is None:
        return False
    left, top, right, bottom = item.region
    width, height = item.size
    return right - left > width + _ROUNDING or bottom - top > height + _ROUNDING


def _has_borders_in_graph(item: ItemInGraph) -> Expr:
    region, size = item.region_and_size
    return (region[2:] - region[:2] > size + _ROUNDING).any()


def _scoring(model: Described, classes: int) -> BoxScoring:
    """The library leaves it to the image processor's class. For a class that Inlay lacks, the head's width tells."""
    config = model.files.config
    processor = processor_class(model.files.image_processor, config.get("model_type"))
    if processor and processor.boxes:
        return processor.boxes
    labels = len(model.known_labels) or config.get("num_labels") or _LABELS_BY_DEFAULT
    if classes == labels + 1:
        return "softmax"
    return "best of queries"
