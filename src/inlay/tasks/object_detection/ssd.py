"""A detector that ends in TFLite_Detection_PostProcess, which has decoded and suppressed its boxes already."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from inlay.errors import InputError
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE
from inlay.tasks.object_detection.boxes import Boxes, in_expected_order
from inlay.tasks.object_detection.detections import Detections
from inlay.tasks.object_detection.in_graph import DetectionsInGraph, best_first

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr


class Ssd(Boxes):
    layout: Literal["postprocessed"] = "postprocessed"
    boxes: str
    classes: str
    scores: str
    count: str

    @classmethod
    def of(cls, model: Described) -> Self:
        from inlay.tflite.detection import DetectionOptions

        operator = model.graph.detection_operator
        assert operator is not None
        options = DetectionOptions.of(operator)
        assert options is not None, "a file with damaged options is refused as it is read"
        settings = {}
        if model.detector:
            settings = model.detector.model_dump(exclude_none=True)
        if settings.keys() - {"score"}:
            raise InputError(f"{model.name} decodes its boxes itself.", 'give only "score" under [detector]')

        labels = model.labels(options.num_classes)
        # A list with one more label starts with the background, which the operator's classes leave out.
        if len(model.known_labels) == options.num_classes + 1:
            labels = model.labels(options.num_classes + 1)[1:]
        boxes, classes, scores, count = (tensor.name for tensor in operator.outputs)
        head = cls(labels=labels, boxes=boxes, classes=classes, scores=scores, count=count)
        return head.model_copy(update={"least_score": settings.get("score", head.least_score)})

    def _every_row(self, outputs: Arrays) -> Detections:
        """The rows after the count hold whatever was in memory, so they get a score of 0."""
        scores = outputs[self.scores][0]
        is_found = np.arange(len(scores)) < np.rint(outputs[self.count].item())
        labels = np.rint(np.where(is_found, outputs[self.classes][0], 0)).clip(0, len(self.labels) - 1)
        corners = np.where(is_found[:, None], outputs[self.boxes][0][:, [1, 0, 3, 2]], 0)
        return Detections(labels.astype(int), np.where(is_found, scores, 0), corners.astype(np.float64))

    def read(self, inputs: Arrays, outputs: Arrays) -> Detections:
        every = self._every_row(outputs)
        is_read = every.scores >= self.least_read
        return Detections(every.labels[is_read], every.scores[is_read], every.corners[is_read])

    def read_in_graph(self, item: ItemInGraph, outputs: Mapping[str, Expr]) -> DetectionsInGraph:
        count = outputs[self.count].reshape(-1)[0].round()
        scores = outputs[self.scores][0]
        scores = scores.where(scores.size(0).astype(count.dtype).arange() < count, 0)
        places = best_first(scores, self.least_score, scores.size(0))
        labels = outputs[self.classes][0][places].round().clip(0, len(self.labels) - 1)
        corners = outputs[self.boxes][0][places, [1, 0, 3, 2]]
        return DetectionsInGraph(labels.astype(np.int64), scores[places], corners.astype(np.float64))

    def without_noise(self, ours: Arrays, expected: Arrays) -> Arrays:
        """The boxes are sorted by their scores, so only the scores have a steady order."""
        our_boxes = self._every_row(ours)
        expected_boxes = self._every_row(expected)
        steady = {**ours, self.count: expected[self.count]}
        for name in (self.boxes, self.classes):
            steady[name] = in_expected_order(ours[name][0], expected[name][0], our_boxes, expected_boxes)[np.newaxis]
        steady[self.scores] = np.where(expected_boxes.scores > 0, our_boxes.scores, expected[self.scores])
        return steady

    def instructions(self) -> str:
        return (
            f"{json.dumps(self.count)} says how many rows of the other outputs are boxes. Keep those whose "
            f"{json.dumps(self.scores)} is {self.least_score:g} or more. {json.dumps(self.boxes)} has a box's top, "
            f"left, bottom and right, as shares of the input's size, and {json.dumps(self.classes)} its label's index. "
            f"{LABELS_ARE}"
        )
