"""TFLite_Detection_PostProcess, with which an SSD decodes its boxes and suppresses those that overlap."""

from __future__ import annotations

import importlib
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from inlay.tflite.objects import Flatbuffer, Operator
from inlay.tflite.vocabulary import DETECTION

_MOST_DETECTIONS = 2**20
_Count = Annotated[int, Field(gt=0, le=_MOST_DETECTIONS)]
_Scale = Annotated[FiniteFloat, Field(gt=0)]


class DetectionOptions(BaseModel):
    max_detections: _Count
    max_classes_per_detection: Annotated[int, Field(gt=0, le=2**10)]
    num_classes: PositiveInt
    nms_score_threshold: FiniteFloat
    nms_iou_threshold: FiniteFloat
    y_scale: _Scale
    x_scale: _Scale
    h_scale: _Scale
    w_scale: _Scale
    # The regular form suppresses within each class. The other takes each anchor's best class, and ignores classes.
    use_regular_nms: bool = False
    detections_per_class: int = 100

    @classmethod
    def of(cls, operator: Operator) -> DetectionOptions | None:
        """None if they are damaged."""
        try:
            return cls.model_validate(importlib.import_module("flatbuffers.flexbuffers").Loads(operator.custom_options))
        except Exception:  # The decoder raises whatever a stray byte leads it to.
            return None

    @property
    def rows(self) -> int:
        return self.max_detections * self.max_classes_per_detection


def is_detection(operator: Operator) -> bool:
    return operator.is_custom and operator.code == DETECTION and len(operator.outputs) == 4


def detection_operator(file: Flatbuffer) -> Operator | None:
    """The operator whose boxes, classes, scores and count are the file's outputs, if there is one."""
    for operator in file.operators:
        if is_detection(operator) and set(operator.outputs) <= set(file.outputs):
            return operator
    return None
