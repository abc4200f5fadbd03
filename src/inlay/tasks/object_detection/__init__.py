"""Object detection, by a model of the kind of DETR, YOLO or SSD. A YOLO's boxes may have keypoints or masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from inlay.load.options import DetectorOptions
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.task import PhotoTask
from inlay.tasks.object_detection.boxes import Boxes
from inlay.tasks.object_detection.queries import Queries
from inlay.tasks.object_detection.ssd import Ssd
from inlay.tasks.object_detection.yolo import Yolo

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class AnyDetector(Boxes):
    """It stands for whichever kind a model, or a bundle, turns out to have."""

    @classmethod
    def of(cls, model: Described) -> Head:
        if model.graph.detection_operator:
            return Ssd.of(model)
        if model.published and not model.detector:
            return Queries.of(model)
        return Yolo.of(model)

    @classmethod
    def stored_kind(cls, settings: Mapping[str, Any]) -> type[Head]:
        if "layout" not in settings:
            return Queries
        if settings["layout"] == "postprocessed":
            return Ssd
        return Yolo


class ObjectDetection(PhotoTask):
    name = "object-detection"
    subject = "an object detector"
    head = AnyDetector
    options = DetectorOptions
    outputs = ("logits", "pred_boxes")
    sees_whole_photo = True

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForObjectDetection") and model.takes_images and not model.takes_text


TASK = ObjectDetection()
