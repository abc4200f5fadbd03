"""The metadata of Ultralytics' exports, from YOLOv5 on, and how their predictors prepare a photo."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PositiveInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.options import Detector

LETTERBOX = Preprocessing(resize="pad", fill=114, odd_margin="round", antialias=False, mean=0.0, std=1.0)
_CENTRE_OF_V5 = Preprocessing(crop_first=(1, 1), resize="stretch", antialias=False)
_TASKS = {
    "classify": "image-classification",
    "detect": "object-detection",
    "pose": "object-detection",
    "segment": "object-detection",
    "semantic": "semantic-segmentation",
}
# ONNX's properties are all text, and these keys have Python's spelling of their values.
_LITERALS = ("args", "end2end", "imgsz", "kpt_shape", "names")
_AS_TENSORS = "add --task tensors, or describe it in a --recipe"

_Shapes = Sequence[Sequence[int | None]]


def _by_index(names: object) -> object:
    if isinstance(names, list):
        return dict(enumerate(names))
    return names


class Export(BaseModel):
    """The other keys, such as the date and the licence, change no result."""

    names: Annotated[dict[int, str | int], BeforeValidator(_by_index)]
    # YOLOv5's own exporter writes only the names and the stride.
    task: str | None = None
    imgsz: tuple[PositiveInt, PositiveInt] | None = None
    kpt_shape: tuple[PositiveInt, Literal[2, 3]] | None = None
    end2end: bool = False
    head: str = ""
    args: dict[str, Any] = {}

    @property
    def labels(self) -> dict[int, str]:
        return {index: str(name) for index, name in self.names.items()}

    def task_for(self, outputs: _Shapes) -> str | None:
        """None for what Inlay does not decode, such as turned boxes, depth, and RT-DETR's queries."""
        if self._classifies(outputs):
            return _TASKS["classify"]
        task = _TASKS.get(self.task or "detect")
        if task == "object-detection" and self.detector(outputs) is None:
            return None
        return task

    def detector(self, outputs: _Shapes) -> Detector | None:
        rows = [shape for shape in outputs if len(shape) == 3]
        if len(rows) != 1 or self._is_rt_detr(outputs) or self.task not in (None, "detect", "pose", "segment"):
            return None
        if self.task is None:
            return Detector(layout="yolov5")
        # YOLOv10's first exports did not say that they are end to end.
        if self.end2end or self.args.get("nms") or rows[0][2] == 6:
            return Detector(layout="end-to-end", keypoints=self.kpt_shape)
        return Detector(layout="yolov8", keypoints=self.kpt_shape)

    def images(self, outputs: _Shapes) -> Preprocessing:
        if self._is_rt_detr(outputs):
            return LETTERBOX.model_copy(update={"resize": "stretch"})
        if not self._classifies(outputs):
            return LETTERBOX
        if self.task is None:
            return _CENTRE_OF_V5
        resize_to: int | tuple[int, int] | None = self.imgsz
        if self.imgsz and self.imgsz[0] == self.imgsz[1]:
            resize_to = self.imgsz[0]
        return Preprocessing(resize_to=resize_to, odd_margin="round", mean=0.0, std=1.0)

    def _classifies(self, outputs: _Shapes) -> bool:
        if self.task is None:
            return [len(shape) for shape in outputs] == [2]
        return self.task == "classify"

    def _is_rt_detr(self, outputs: _Shapes) -> bool:
        """Older exports name no head. They have a row for each query, of a box and a score for each label."""
        if self.head:
            return self.head == "RTDETRDecoder"
        row_length = 4 + len(self.names)
        return self.task == "detect" and any(tuple(shape[1:]) == (300, row_length) for shape in outputs)


def from_properties(properties: Mapping[str, str], file_name: str) -> Export | None:
    """The metadata in an ONNX model's `metadata_props`, if it is Ultralytics'."""
    if not _is_an_export(properties):
        return None
    fields: dict[str, object] = dict(properties)
    for key in properties.keys() & _LITERALS:
        fields[key] = _literal(properties[key])
        if fields[key] is None:
            raise InputError(f'"{key}" in the metadata of {file_name} is not a plain value.', _AS_TENSORS)
    return _validated(fields, file_name)


def from_text(text: str, file_name: str) -> Export | None:
    """The metadata in a file that a TFLite file ends with, if it is Ultralytics'. It is JSON, or Python's spelling."""
    if not text.startswith("{"):
        return None
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = _literal(text)
    if fields is None:
        raise InputError(f"the metadata of {file_name} is not a table of plain values.", _AS_TENSORS)
    if not isinstance(fields, dict) or not _is_an_export(fields):
        return None
    return _validated(fields, file_name)


def _is_an_export(fields: Mapping[str, object]) -> bool:
    return "names" in fields and "stride" in fields


def _literal(text: str) -> object:
    """The value that the text spells, or None. Nothing in it is run: a name or a call is an error."""
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _validated(fields: Mapping[str, object], file_name: str) -> Export:
    try:
        return Export.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"in the metadata of {file_name}, {describe_invalid(error)}.", _AS_TENSORS) from None
