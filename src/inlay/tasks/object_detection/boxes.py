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

# A box is given from the second score up. One of the third must be found by both models, and one of the first is
# no invention.
FAINT, GIVEN, CONFIDENT = 0.3, 0.5, 0.7
LEAST_OVERLAP = 0.8
_JUMPING_SHARE = 0.05
_LABELS_BY_DEFAULT = 2  # `transformers` saves no `id2label` for these.


class Detections(NamedTuple):
    labels: Array
    scores: Array
    corners: Array  # left, top, right and bottom, from 0 to 1


class Boxes(Head):
    metric = "box agreement"
    good = 0.9
    wrong = 0.6
    allowed_loss = 0.005

    logits: str
    boxes: str
    labels: tuple[str, ...]
    has_no_object: bool  # as a last class, against which the others compete
    most_boxes: int | None = None  # that a photo gets, where a query may give several

    @classmethod
    def of(cls, model: Described) -> Self:
        logits = model.output(["logits"], 3)
        boxes = model.output(["pred_boxes"], 3)
        if boxes == logits or model.outputs[boxes][-1] != 4:
            raise InputError(f'{model.files.name} gives no "logits" and "pred_boxes".', "name another --task")
        _, queries, classes = (size or 0 for size in model.outputs[logits])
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
            queries, labels = queries[best], labels[best]
        centres, sizes = np.split(outputs[self.boxes][0][queries].astype(np.float64), 2, axis=1)
        return Detections(labels, scores[queries, labels], np.hstack([centres - sizes / 2, centres + sizes / 2]))

    def _scores(self, outputs: Arrays) -> Array:
        """By query and label."""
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
        jumped = idle[np.argsort(-errors[idle])[: int(_JUMPING_SHARE * len(errors))]]
        boxes[0, jumped] = expected[self.boxes][0, jumped]
        return {**ours, self.boxes: boxes}

    def answer(self, item: Item, reading: Detections) -> dict[str, Any]:
        left, top, right, bottom = item.region
        pixels = reading.corners * ([right - left, bottom - top] * 2) + [left, top] * 2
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
        how = 'a softmax, whose last class is "no object"' if self.has_no_object else "a sigmoid"
        limit = f", and at most the best {self.most_boxes}" if self.most_boxes else ""
        return (
            f"Each query's {json.dumps(self.logits)} become scores by {how}; keep those from {GIVEN} up{limit}. "
            f"{json.dumps(self.boxes)} has its centre, width and height, as shares of the input's, with any padding. "
            f"{LABELS_ARE}"
        )

    def compare(self, ours: Sequence[Detections], expected: Sequence[Detections]) -> list[Outcome]:
        return list(map(_outcome, ours, expected))


def _scoring(model: Described, classes: int) -> BoxScoring:
    """The library leaves it to the image processor's class. For a class that Inlay lacks, the head's width tells."""
    config = model.files.config
    processor = processor_class(model.files.image_processor, config.get("model_type"))
    if processor and processor.boxes:
        return processor.boxes
    labels = len(model.known_labels) or config.get("num_labels") or _LABELS_BY_DEFAULT
    return "softmax" if classes - 1 == labels else "best of queries"


def overlaps(some: Array, others: Array) -> Array:
    """The intersection over the union, of each of `some` boxes with each of the `others`."""
    sides = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    shared = sides.clip(min=0).prod(axis=-1)
    first, second = ((each[:, 2:] - each[:, :2]).prod(axis=-1) for each in (some, others))
    ratios: Array = shared / np.maximum(first[:, None] + second - shared, 1e-12)
    return ratios


def _outcome(ours: Detections, expected: Detections) -> Outcome:
    """Boxes are paired by their overlap, as the order of a model's queries may change with the least noise."""
    overlap = overlaps(expected.corners, ours.corners) * (expected.labels[:, None] == ours.labels)
    is_match = overlap >= LEAST_OVERLAP
    confident = np.flatnonzero(expected.scores >= CONFIDENT)
    is_free = ours.scores >= GIVEN
    found = 0
    for index in confident:
        if (is_match[index] & is_free).any():
            is_free[(overlap[index] * is_free).argmax()] = False
            found += 1
    # A box of ours that only fits one of float's badly has counted already.
    is_invented = (ours.scores >= CONFIDENT) & ~(overlap[expected.scores >= FAINT] >= 0.5).any(axis=0)
    distances = np.square(1 - overlap) + np.square(expected.scores[:, None] - ours.scores)
    losses = [*distances.min(axis=1, initial=1)[expected.scores >= GIVEN], *np.ones(is_invented.sum())]
    return Outcome(found, len(confident) + int(is_invented.sum()), 0, float(np.mean(losses)) if losses else 0.0)
