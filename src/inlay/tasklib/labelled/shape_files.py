"""The objects in each photo: COCO's JSON, or YOLO's text files."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_json_object, read_text
from inlay.load.samples.sample_files import listed
from inlay.tasklib.labelled.truth import PhotoNames, TrueObject, Truth, lacks_labels, match_labels, unknown_labels

# Labelling tools write this file beside YOLO's, with the name of each class.
_CLASS_LIST = "classes.txt"
# A tool's rounding may put a point a little outside its photo.
_LARGEST_SHARE = 1.1
_YOLO_LINE = "write a class, and then a box's centre and size or a polygon's points, as shares of the photo's size"

# It gives a photo's width and height.
SizeOf = Callable[[str], tuple[int, int]]


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt | None = None
    height: PositiveInt | None = None


class _CocoCategory(BaseModel):
    id: int
    name: str


class _CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    segmentation: list[list[FiniteFloat]] | dict[str, Any] | None = None
    iscrowd: bool = False


class _Coco(BaseModel):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoAnnotation]


def from_coco(path: Path, photos: PhotoNames, labels: Sequence[str], size_of: SizeOf) -> Truth:
    try:
        coco = _Coco.model_validate(read_json_object(path))
    except ValidationError as error:
        raise InputError(f"in {path}, {describe_invalid(error)}.", "give a file in COCO's form for instances") from None

    truth = Truth()
    found = {}
    for image in coco.images:
        photo = photos.find(image.file_name)
        if photo is not None:
            found[image.id] = photo, image
            truth.shapes[photo] = []
    annotations = [annotation for annotation in coco.annotations if annotation.image_id in found]
    names = {category.id: category.name for category in coco.categories}
    for annotation in annotations:
        if annotation.category_id not in names:
            raise InputError(f'{path} lists no category {annotation.category_id} under "categories".', "add it")
    matched = _matched(path, [names[annotation.category_id] for annotation in annotations], labels, truth)

    for annotation in annotations:
        name = names[annotation.category_id]
        if name not in matched:
            continue
        photo, image = found[annotation.image_id]
        # The photos may have been shrunk since they were labelled.
        size = size_of(photo)
        width = image.width or size[0]
        height = image.height or size[1]
        left, top, box_width, box_height = annotation.bbox
        corners = left / width, top / height, (left + box_width) / width, (top + box_height) / height
        outline = annotation.segmentation
        if isinstance(outline, list):
            zoom = np.array(size) / (width, height)
            outline = [(np.array(points) * np.resize(zoom, len(points))).tolist() for points in outline]
        truth.shapes[photo].append(TrueObject(matched[name][0], corners, outline, annotation.iscrowd))
    return truth


def _matched(path: Path, names: Sequence[str], labels: Sequence[str], truth: Truth) -> Mapping[str, list[str]]:
    """A detector is often trained on some of a data set's classes, so the others are left out."""
    matched = match_labels(names, labels)
    unknown = unknown_labels(names, matched)
    if unknown and not matched:
        raise lacks_labels(path, unknown, labels)
    if unknown:
        truth.notes.append(f"Left out of {path.name}, as the model has no such labels: {listed(unknown)}.")
    return matched


def from_yolo(
    folder: Path, files: Sequence[Path], photos: PhotoNames, labels: Sequence[str], size_of: SizeOf, *, of_poses: bool
) -> Truth:
    """A photo with no file has no objects. After the box of a pose come its keypoints, which are no polygon."""
    truth = Truth()
    by_index: dict[int, str | None] = dict(enumerate(labels))
    if folder / _CLASS_LIST in files:
        names = [line.strip() for line in read_text(folder / _CLASS_LIST).rstrip().splitlines()]
        matched = _matched(folder / _CLASS_LIST, names, labels, truth)
        by_index = {index: next(iter(matched.get(name, ())), None) for index, name in enumerate(names)}

    for file in files:
        photo = photos.find(file.relative_to(folder).with_suffix("").as_posix())
        if photo is None:
            continue
        truth.shapes[photo] = []
        for number, line in enumerate(read_text(file).splitlines(), 1):
            if not line.strip():
                continue
            index, numbers = _parse_line(line, f"line {number} of {file}", of_poses=of_poses)
            if index not in by_index:
                raise InputError(
                    f"line {number} of {file} has the class {index}, and there are {len(by_index):,}.",
                    f"count from 0 in the model's order, or list the names in {_CLASS_LIST}",
                )
            label = by_index[index]
            if label is not None:
                truth.shapes[photo].append(_yolo_shape(label, numbers, size_of(photo)))
    if truth.shapes:
        truth.shapes = {photo: truth.shapes.get(photo, []) for photo in photos.names}
    return truth


def _parse_line(line: str, where: str, *, of_poses: bool) -> tuple[int, list[float]]:
    try:
        index, *numbers = [float(word) for word in line.split()]
    except ValueError:
        raise InputError(f"{where} has more than numbers.", _YOLO_LINE) from None
    if of_poses or len(numbers) == 5:  # A fifth number is a detector's score.
        numbers = numbers[:4]
    is_a_shape = len(numbers) >= 4 and len(numbers) % 2 == 0
    if not index.is_integer() or not is_a_shape or not all(math.fabs(share) <= _LARGEST_SHARE for share in numbers):
        raise InputError(f"{where} is not a class and a shape.", _YOLO_LINE)
    return int(index), numbers


def _yolo_shape(label: str, numbers: Sequence[float], size: tuple[int, int]) -> TrueObject:
    if len(numbers) == 4:
        x, y, width, height = numbers
        return TrueObject(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    points = np.reshape(numbers, (-1, 2))
    left, top = points.min(axis=0)
    right, bottom = points.max(axis=0)
    return TrueObject(label, (left, top, right, bottom), [(points * size).ravel().tolist()])
