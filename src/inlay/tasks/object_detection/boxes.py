"""Boxes, judged by how many of float's confident ones are found again."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.models.image_processors import processor_class
from inlay.load.models.processor_classes import BoxScoring
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.modalities.photos.encoder import PaddedPhoto
from inlay.tasklib.prediction.head import LABELS_ARE, Described, Head, sigmoid, softmax

# A box of ours is no invention if float has one there with at least this score.
FAINT = 0.3
# An answer has the boxes from this score up.
GIVEN = 0.5
# Both models must find a box that has this score in one of them.
CONFIDENT = 0.7
# Two boxes are the same from this IoU up, and lie on the same thing from the second.
LEAST_IOU = 0.8
_LOOSE_IOU = 0.5
_JUMPING_FRACTION = 0.05
_LABELS_BY_DEFAULT = 2  # `transformers` saves no `id2label` for these.


class Detections(NamedTuple):
    labels: Array
    scores: Array
    # These are each box's left, top, right and bottom, from 0 to 1.
    corners: Array


class Boxes(Head):
    metric = "box agreement"
    good = 0.9
    wrong = 0.6
    allowed_loss = 0.005
    doubtful_loss = 0.125

    logits: str
    boxes: str
    labels: tuple[str, ...]
    # A last class may stand for "no object", and then the others compete against it.
    has_no_object: bool
    # Where a query may give several boxes, a photo gets at most so many.
    most_boxes: int | None = None

    @classmethod
    def of(cls, model: Described) -> Self:
        logits = model.output(["logits"], 3)
        boxes = model.output(["pred_boxes"], 3)
        if boxes == logits or model.outputs[boxes][-1] != 4:
            raise InputError(f'{model.files.name} gives no "logits" and "pred_boxes".', "name another --task")
        queries = model.outputs[logits][1] or 0
        classes = model.outputs[logits][2] or 0
        scoring = _scoring(model, classes)
        if scoring == "softmax":
            return cls(logits=logits, boxes=boxes, labels=model.labels(classes - 1), has_no_object=True)
        most_boxes = 100 if scoring == "best 100" else queries
        return cls(logits=logits, boxes=boxes, labels=model.labels(classes), has_no_object=False, most_boxes=most_boxes)

    def read(self, inputs: Arrays, outputs: Arrays) -> Detections:
        scores = self._scores(outputs)
        queries, labels = np.nonzero(scores >= FAINT / 2)
        if self.most_boxes is not None and len(queries) > self.most_boxes:
            best = np.argsort(-scores[queries, labels], kind="stable")[: self.most_boxes]
            queries = queries[best]
            labels = labels[best]
        boxes = outputs[self.boxes][0][queries].astype(np.float64)
        centres, sizes = np.split(boxes, 2, axis=1)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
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
        finds_nothing = np.maximum(self._scores(ours), self._scores(expected)).max(axis=-1) < FAINT / 2
        idle = np.flatnonzero(finds_nothing & np.isfinite(errors))
        furthest_first = idle[np.argsort(-errors[idle])]
        jumped = furthest_first[: int(_JUMPING_FRACTION * len(errors))]
        boxes[0, jumped] = expected[self.boxes][0, jumped]
        return {**ours, self.boxes: boxes}

    def answer(self, item: Item, reading: Detections) -> dict[str, Any]:
        left, top, right, bottom = item.region
        width = right - left
        height = bottom - top
        pixels = reading.corners * [width, height, width, height] + [left, top, left, top]
        is_given = reading.scores >= GIVEN
        if isinstance(item, PaddedPhoto):
            centres = (pixels[:, :2] + pixels[:, 2:]) / 2
            is_given &= ((centres >= 0) & (centres <= item.size)).all(axis=1)
            pixels = pixels.clip(0, [*item.size, *item.size])
        boxes = []
        for index in np.argsort(-reading.scores, kind="stable"):
            if is_given[index]:
                label = self.labels[reading.labels[index]]
                boxes.append({"label": label, "score": float(reading.scores[index]), "box": pixels[index].tolist()})
        return {"boxes": boxes}

    def instructions(self) -> str:
        activation = "a sigmoid"
        if self.has_no_object:
            activation = 'a softmax, whose last class is "no object"'
        limit = ""
        if self.most_boxes:
            limit = f", and at most the best {self.most_boxes}"
        return (
            f"Each query's {json.dumps(self.logits)} become scores by {activation}; keep those from {GIVEN} up{limit}. "
            f"{json.dumps(self.boxes)} has its centre, width and height, as shares of the input's, with any padding. "
            f"{LABELS_ARE}"
        )

    def compare(self, ours: Sequence[Detections], expected: Sequence[Detections]) -> list[Outcome]:
        return [_outcome(mine, theirs) for mine, theirs in zip(ours, expected, strict=True)]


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


def _outcome(ours: Detections, expected: Detections) -> Outcome:
    """Boxes are paired by their IoU, as the order of a model's queries may change with the least noise."""
    # These matrices have a row for each of float's boxes, and a column for each of ours.
    has_same_label = expected.labels[:, None] == ours.labels
    ious = iou(expected.corners, ours.corners) * has_same_label
    is_match = ious >= LEAST_IOU

    confident = np.flatnonzero(expected.scores >= CONFIDENT)
    is_unpaired = ours.scores >= GIVEN
    found = 0
    for index in confident:
        if (is_match[index] & is_unpaired).any():
            closest = (ious[index] * is_unpaired).argmax()
            is_unpaired[closest] = False
            found += 1

    # A box of ours that only fits one of float's badly has counted already.
    has_counterpart = (ious[expected.scores >= FAINT] >= _LOOSE_IOU).any(axis=0)
    invented = int(((ours.scores >= CONFIDENT) & ~has_counterpart).sum())

    distances = np.square(1 - ious) + np.square(expected.scores[:, None] - ours.scores)
    nearest = distances.min(axis=1, initial=1)
    losses = np.concatenate([nearest[expected.scores >= GIVEN], np.ones(invented)])
    loss = 0.0
    if len(losses):
        loss = float(losses.mean())
    return Outcome(agreed=found, total=len(confident) + invented, near_ties=0, loss=loss)
