"""Top-1, mAP and mIoU, from the answers that a session would give."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.media.photo_files import opened_photo
from inlay.tasklib.labelled.truth import TrueObject, Truth
from inlay.tasklib.prediction.head import LabelledMetric
from inlay.tasklib.prediction.masks import decoded

# A mask has this for a pixel that is not labelled, as Pascal VOC's and Cityscapes' have.
_VOID = 255
_IGNORED = -1
# COCO's mAP counts so many boxes of each label in a photo.
_MOST_BOXES = 100

_Answer = Mapping[str, Any]
_Size = tuple[int, int]


class Metric(ABC):
    """One model's score, photo by photo."""

    def __init__(self, truth: Truth, labels: Sequence[str]) -> None:
        self._truth = truth
        self._labels = labels
        # An answer has only a label's name, so labels of one name are one.
        self._indices = {label: labels.index(label) for label in set(labels)}

    @abstractmethod
    def add(self, photo: str, size: _Size, answer: _Answer) -> None:
        """`size` is the photo's width and height."""

    @abstractmethod
    def value(self) -> float | None:
        """From 0 to 1, or None if the labels have nothing to find."""


class TopOne(Metric):
    def __init__(self, truth: Truth, labels: Sequence[str]) -> None:
        super().__init__(truth, labels)
        self._hits: list[bool] = []

    def add(self, photo: str, size: _Size, answer: _Answer) -> None:
        self._hits.append(answer["label"] in self._truth.labels[photo])

    def value(self) -> float:
        return float(np.mean(self._hits))


class MeanAveragePrecision(Metric):
    """COCO's, of boxes: the mean over the labels, and over the IoUs from 0.5 to 0.95."""

    def __init__(self, truth: Truth, labels: Sequence[str]) -> None:
        super().__init__(truth, labels)
        self._images: list[dict[str, int]] = []
        self._wanted: list[dict[str, Any]] = []
        self._found: list[dict[str, Any]] = []

    def add(self, photo: str, size: _Size, answer: _Answer) -> None:
        self._images.append({"id": len(self._images) + 1})
        for shape in self._truth.shapes[photo]:
            corners = np.multiply(shape.corners, size * 2).tolist()
            self._add_box(self._wanted, shape.label, corners, iscrowd=shape.is_crowd)
        for box in answer["boxes"]:
            self._add_box(self._found, box["label"], box["box"], score=box["score"])

    def _add_box(self, boxes: list[dict[str, Any]], label: str, corners: Sequence[float], **more: object) -> None:
        left, top, right, bottom = corners
        box = {
            "id": len(boxes) + 1,
            "image_id": len(self._images),
            "category_id": self._indices[label],
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
        }
        boxes.append(box | more)

    def value(self) -> float | None:
        with contextlib.redirect_stdout(io.StringIO()):  # The library prints its progress.
            evaluation = COCOeval(self._as_coco(self._wanted), self._as_coco(self._found), "bbox")
            # The first range of areas is that of all boxes.
            evaluation.params.areaRng = evaluation.params.areaRng[:1]
            evaluation.params.maxDets = [_MOST_BOXES]
            evaluation.evaluate()
            evaluation.accumulate()
        precisions = evaluation.eval["precision"]
        # A label that no photo has is marked by -1.
        counted = precisions[precisions >= 0]
        if not counted.size:
            return None
        return float(counted.mean())

    def _as_coco(self, boxes: list[dict[str, Any]]) -> Any:
        coco = COCO()
        categories = [{"id": index} for index in self._indices.values()]
        coco.dataset = {"images": self._images, "categories": categories, "annotations": boxes}
        coco.createIndex()
        return coco


class MeanIou(Metric):
    """The mean over the labels that either side has, each over all the photos' pixels."""

    def __init__(self, truth: Truth, labels: Sequence[str]) -> None:
        super().__init__(truth, labels)
        self._intersections = np.zeros(len(labels))
        self._unions = np.zeros(len(labels))

    def add(self, photo: str, size: _Size, answer: _Answer) -> None:
        if photo in self._truth.masks:
            wanted = self._read_mask(self._truth.masks[photo], size)
        else:
            wanted = self._drawn(photo, self._truth.shapes[photo], size)
        found = np.full(wanted.shape, _IGNORED)
        for segment in answer["segments"]:
            found[decoded(segment["mask"])] = self._indices[segment["label"]]

        def areas(labels: Array) -> Array:
            return np.bincount(labels[labels != _IGNORED], minlength=len(self._labels))

        intersections = areas(wanted[wanted == found])
        self._intersections += intersections
        self._unions += areas(wanted) + areas(found[wanted != _IGNORED]) - intersections

    def _read_mask(self, path: Path, size: _Size) -> Array:
        with opened_photo(path) as image:
            if len(image.getbands()) != 1:
                raise InputError(f"{path} has colours.", "save each pixel as its label's index, in grey or a palette")
            if image.size != size:
                image = image.resize(size, Image.Resampling.NEAREST)
            indices = np.asarray(image).astype(int)
        count = len(self._labels)
        if count == 2 and not (indices == 1).any():  # A mask of one kind of thing is mostly saved in black and white.
            indices[indices == _VOID] = 1
        is_void = (indices == _VOID) & (count <= _VOID)
        largest = indices[~is_void].max(initial=0)
        if largest >= count:
            raise InputError(
                f"{path} has the value {largest}, and the model has {count:,} labels.",
                f"save each pixel as its label's index from 0, or as {_VOID} to leave it out",
            )
        merged = np.array([self._indices[label] for label in self._labels])
        return np.where(is_void, _IGNORED, merged[np.where(is_void, 0, indices)])

    def _drawn(self, photo: str, shapes: Sequence[TrueObject], size: _Size) -> Array:
        """What lies in no shape is the background, or is left out if the model has no such label."""
        width, height = size
        backgrounds = [label for label in self._labels if "background" in label.casefold() or label == "LABEL_0"]
        indices = np.full((height, width), self._indices[backgrounds[0]] if backgrounds else _IGNORED)
        for shape in shapes:
            indices[_filled(photo, shape.segmentation, size)] = self._indices[shape.label]
        return indices

    def value(self) -> float | None:
        is_present = self._unions > 0
        if not is_present.any():
            return None
        return float(np.mean(self._intersections[is_present] / self._unions[is_present]))


def _filled(photo: str, outline: Any, size: _Size) -> Array:
    """The mask of COCO's polygons or run lengths."""
    width, height = size
    no_outline = InputError(f"an object of {photo} has no outline that fits it.", "give polygons, or masks as PNG")
    if isinstance(outline, list):
        polygons = [points for points in outline if len(points) >= 6]
        if not polygons:
            raise no_outline
        return decoded(pycocotools.mask.merge(pycocotools.mask.frPyObjects(polygons, height, width)))
    if not outline or outline.get("size") != [height, width]:
        raise no_outline
    try:
        if isinstance(outline["counts"], list):
            outline = pycocotools.mask.frPyObjects(outline, height, width)
        return decoded(outline)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise no_outline from None


METRICS: dict[LabelledMetric, type[Metric]] = {"top-1": TopOne, "mAP": MeanAveragePrecision, "mIoU": MeanIou}
