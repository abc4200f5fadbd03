"""YOLO's outputs: a row for each anchor or each box, with any keypoints or coefficients of a mask at its end."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from PIL import Image

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.media.preprocessing import has_channels_last, image_sizes
from inlay.load.options import Detector, DetectorLayout
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE
from inlay.tasklib.prediction.masks import RunLengths, encoded
from inlay.tasks.object_detection.boxes import Boxes, in_expected_order
from inlay.tasks.object_detection.detections import Detections, corners_of, suppress
from inlay.tasks.object_detection.in_graph import (
    DetectionsInGraph,
    best_first,
    corners_in_graph,
    masks_in_graph,
    unsuppressed,
)

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr

# These are the limits of Ultralytics' predictors.
_DEFAULTS = {
    "yolov5": Detector(score=0.25, iou=0.45, most_boxes=1000),
    "yolov8": Detector(score=0.25, iou=0.7, most_boxes=300),
    "end-to-end": Detector(score=0.25, iou=1, most_boxes=300),
}
_MOST_CANDIDATES = 30_000
# Where a typical coordinate is above this, they are pixels.
_LARGEST_FRACTION = 2
_DESCRIBE_IT = "say what it gives under [detector] in a --recipe, or add --task tensors"


class Yolo(Boxes):
    layout: DetectorLayout
    output: str
    # The converters to TFLite may swap the last two axes, so either order is taken.
    has_rows_last: bool
    # These are the width and the height of the input.
    size: tuple[int, int]
    units: Literal["pixels", "fractions"]
    most_iou: float
    most_boxes: int
    # These are the count of the keypoints, and of the numbers that each has.
    keypoints: tuple[int, int] | None = None
    prototypes: str | None = None
    has_channels_last: bool = False

    @classmethod
    def of(cls, model: Described) -> Self:
        stated = model.detector or Detector()
        output = _only_output(model, 3)
        if output is None:
            raise InputError(f"{model.name} has no one output with a row for each box.", "add --task tensors")
        model.require_real_numbers(output)
        _, first, last = model.shape(output)
        layout = stated.layout
        if layout is None and first < last:
            layout = "yolov8"
        if layout is None:
            raise InputError(f'"{output}" of {model.name} may have the layout "yolov5" or "end-to-end".', _DESCRIBE_IT)

        prototypes = _only_output(model, 4)
        extra_numbers = 0
        if prototypes:
            extra_numbers = model.shape(prototypes)[-1 if has_channels_last(model.graph.input) else 1]
        elif stated.keypoints:
            extra_numbers = stated.keypoints[0] * stated.keypoints[1]
        row_length, label_count = _row_length_and_labels(model, output, layout, extra_numbers)

        limits = _DEFAULTS[layout].model_copy(update=stated.model_dump(exclude_none=True))
        sizes = image_sizes(model.graph.input)
        head = cls.model_validate(
            {
                "labels": model.labels(label_count),
                "least_score": limits.score,
                "layout": layout,
                "output": output,
                "has_rows_last": last != row_length,
                "size": (sizes.width, sizes.height),
                "units": stated.units or "pixels",
                "most_iou": limits.iou,
                "most_boxes": limits.most_boxes,
                "keypoints": stated.keypoints,
                "prototypes": prototypes,
                "has_channels_last": has_channels_last(model.graph.input),
            }
        )
        if stated.units:
            return head
        return head.model_copy(update={"units": head._units_of(model)})

    def _units_of(self, model: Described) -> str:
        """Exporters divide the coordinates by the input's size for some formats and precisions, so a run must tell."""
        coordinates = np.abs(self._rows(model.graph.trial_outputs())[:, :4])
        if coordinates.any():
            is_in_pixels = np.median(coordinates[coordinates > 0]) > _LARGEST_FRACTION
        else:  # The model has suppressed its boxes itself. Only those that came through TensorFlow are divided.
            is_in_pixels = not has_channels_last(model.graph.input)
        return "pixels" if is_in_pixels else "fractions"

    @property
    def gives_keypoints(self) -> bool:
        return self.keypoints is not None

    def _rows(self, outputs: Arrays) -> Array:
        rows: Array = outputs[self.output][0]
        if self.has_rows_last:
            return rows.T
        return rows

    @property
    def _extent(self) -> Array:
        """The input's width and height, in the model's own units."""
        if self.units == "pixels":
            return np.array(self.size)
        return np.ones(2)

    def _boxes(self, rows: Array) -> tuple[Detections, Array]:
        """A box for each row, and the numbers that follow it there."""
        extent = np.tile(self._extent, 2)
        if self.layout == "end-to-end":
            labels = np.rint(rows[:, 5]).clip(0, len(self.labels) - 1).astype(int)
            return Detections(labels, rows[:, 4], rows[:, :4] / extent), rows[:, 6:]

        first_label = 5 if self.layout == "yolov5" else 4
        end = first_label + len(self.labels)
        by_label = rows[:, first_label:end]
        scores = by_label.max(axis=1)
        if self.layout == "yolov5":
            scores = scores * rows[:, 4]
        return Detections(by_label.argmax(axis=1), scores, corners_of(rows[:, :4]) / extent), rows[:, end:]

    def read(self, inputs: Arrays, outputs: Arrays) -> Detections:
        every, details = self._boxes(self._rows(outputs))
        candidates = np.flatnonzero(every.scores >= self.least_read)
        candidates = candidates[np.argsort(-every.scores[candidates], kind="stable")][:_MOST_CANDIDATES]
        labels, scores, corners = every.labels[candidates], every.scores[candidates], every.corners[candidates]
        kept = candidates[suppress(corners, scores, labels, self.most_iou, self.most_boxes)]

        keypoints = None
        masks = None
        if self.prototypes:
            found = self._masks(outputs[self.prototypes][0], details[kept], every.corners[kept])
            kept = kept[list(found)]
            masks = list(found.values())
        elif self.keypoints:
            keypoints = self._keypoints(details[kept].reshape(len(kept), *self.keypoints))
        return Detections(every.labels[kept], every.scores[kept], every.corners[kept], keypoints, masks)

    def _keypoints(self, numbers: Array) -> Array:
        """A model that gives its points no scores is taken to be sure of them."""
        points = np.ones((*numbers.shape[:2], 3))
        points[..., : numbers.shape[2]] = numbers
        points[..., :2] /= self._extent
        return points

    def _masks(self, prototypes: Array, coefficients: Array, corners: Array) -> dict[int, RunLengths]:
        """Each box's mask, by the box's number. A box whose mask is empty has found nothing, and is left out."""
        if self.has_channels_last:
            prototypes = np.moveaxis(prototypes, -1, 0)
        width, height = self.size
        columns = np.arange(width)
        rows = np.arange(height)[:, None]
        masks = {}
        for number, (left, top, right, bottom) in enumerate(corners * [width, height, width, height]):
            logits = np.tensordot(coefficients[number], prototypes, 1).astype(np.float32)
            mask = np.asarray(Image.fromarray(logits).resize(self.size, Image.Resampling.BILINEAR)) > 0
            mask &= (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
            if mask.any():
                masks[number] = encoded(mask)
        return masks

    def _boxes_in_graph(self, rows: Expr) -> tuple[DetectionsInGraph, Expr]:
        extent = np.tile(self._extent, 2)
        if self.layout == "end-to-end":
            labels = rows[:, 5].round().clip(0, len(self.labels) - 1).astype(np.int64)
            return DetectionsInGraph(labels, rows[:, 4], rows[:, :4].astype(np.float64) / extent), rows[:, 6:]

        first_label = 5 if self.layout == "yolov5" else 4
        end = first_label + len(self.labels)
        by_label = rows[:, first_label:end]
        scores = by_label.max(1)
        if self.layout == "yolov5":
            scores = scores * rows[:, 4]
        return DetectionsInGraph(by_label.argmax(1), scores, corners_in_graph(rows[:, :4]) / extent), rows[:, end:]

    def read_in_graph(self, item: ItemInGraph, outputs: Mapping[str, Expr]) -> DetectionsInGraph:
        rows = outputs[self.output][0].astype(np.float32)
        if self.has_rows_last:
            rows = rows.transpose(1, 0)
        every, details = self._boxes_in_graph(rows)
        candidates = best_first(every.scores, self.least_score, _MOST_CANDIDATES)
        corners = every.corners[candidates]
        labels = every.labels[candidates]
        kept = candidates[unsuppressed(corners, labels, len(self.labels), self.most_iou, self.most_boxes)]
        found = DetectionsInGraph(every.labels[kept], every.scores[kept], every.corners[kept])

        if self.prototypes:
            prototypes = outputs[self.prototypes][0].astype(np.float32)
            if self.has_channels_last:
                prototypes = prototypes.transpose(2, 0, 1)
            masks = masks_in_graph(prototypes, details[kept], found.corners, self.size)
            return found._replace(masks=masks).only(masks.any(1, 2))
        if self.keypoints:
            count, length = self.keypoints
            points = details.reshape(-1, count, length).astype(np.float64).pad([0, 0, 0], [0, 0, 3 - length], 1)
            return found._replace(keypoints=points[kept] / [*self._extent, 1])
        return found

    def task_instructions(self) -> list[str]:
        if not self.prototypes:
            return []
        return ["A mask is given as pixels, and not as a polygon, as no operator traces an outline."]

    def for_labels(self) -> Self:
        """The mAP is that of the boxes, and the masks of so many faint ones would take most of its time."""
        return super().for_labels().model_copy(update={"prototypes": None, "keypoints": None})

    def without_noise(self, ours: Arrays, expected: Arrays) -> Arrays:
        """A model that is end to end sorts its boxes by their scores, so only the scores have a steady order."""
        if self.layout != "end-to-end" or ours[self.output].shape != expected[self.output].shape:
            return ours
        our_rows = self._rows(ours)
        expected_rows = self._rows(expected)
        rows = in_expected_order(our_rows, expected_rows, self._boxes(our_rows)[0], self._boxes(expected_rows)[0])
        rows[:, 4] = our_rows[:, 4]
        if self.has_rows_last:
            rows = rows.T
        return {**ours, self.output: rows[np.newaxis]}

    def instructions(self) -> str:
        line = "column" if self.has_rows_last else "row"
        numbers = {
            "yolov5": "a box's centre, width and height, a score that multiplies the rest, and a score for each label",
            "yolov8": "a box's centre, width and height, and a score for each label",
            "end-to-end": "a box's left, top, right and bottom, its score, and its label's index",
        }
        units = "the input's pixels" if self.units == "pixels" else "shares of the input's width and height"
        sentences = [
            f"Each {line} of {json.dumps(self.output)} has {numbers[self.layout]}.",
            f"Places are in {units}, with any padding.",
            f"Keep the boxes with a score from {self.least_score:g} up, and at most the best {self.most_boxes}.",
        ]
        if self.most_iou < 1:
            sentences.append(
                f"Give each its best label, and drop it if its IoU with a better one of that is over {self.most_iou:g}."
            )
        if self.prototypes:
            sentences.append(
                f"The other numbers weigh the channels of {json.dumps(self.prototypes)}. Enlarge that sum to the "
                "input's size with a bilinear filter; the mask is where it is above 0, inside the box."
            )
        elif self.keypoints:
            count, length = self.keypoints
            each = "an x, a y and a score" if length == 3 else "an x and a y"
            sentences.append(f"The other numbers are {count} keypoints, each {each}.")
        return " ".join([*sentences, LABELS_ARE])


def _only_output(model: Described, rank: int) -> str | None:
    names = [name for name, shape in model.outputs.items() if len(shape) == rank and None not in shape]
    if len(names) == 1:
        return names[0]
    return None


def _row_length_and_labels(
    model: Described, output: str, layout: DetectorLayout, extra_numbers: int
) -> tuple[int, int]:
    """How many numbers a box has, and how many labels there are. `extra_numbers` are of a mask or of keypoints."""
    _, *sizes = model.shape(output)
    label_count = len(model.known_labels)
    if layout == "end-to-end":
        if not label_count:
            raise InputError(f"nothing says which labels {model.name} has.", 'list them as "labels" in a --recipe')
        row_length = 6 + extra_numbers
    else:
        other_numbers = extra_numbers + (5 if layout == "yolov5" else 4)
        label_count = label_count or max(min(sizes) - other_numbers, 1)
        row_length = other_numbers + label_count
    if row_length not in sizes:
        raise InputError(
            f'"{output}" of {model.name} has the shape {list(model.shape(output))}, and with the layout "{layout}" '
            f"and {label_count:,} labels a box would have {row_length:,} numbers.",
            f'check any "labels", {_DESCRIBE_IT}',
        )
    return row_length, label_count
