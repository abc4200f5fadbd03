"""Object detection by a model of DETR's kind: a label and a box for each of its queries, with no suppression."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.tasklib.prediction.task import PhotoTask
from inlay.tasks.object_detection.boxes import Boxes

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class ObjectDetection(PhotoTask):
    name = "object-detection"
    subject = "an object detector"
    head = Boxes
    outputs = ("logits", "pred_boxes")

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForObjectDetection") and model.takes_images and not model.takes_text


TASK = ObjectDetection()
