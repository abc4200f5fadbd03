"""Image classification: a label for a photo."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.options import LabelOptions
from inlay.tasklib.prediction.labels import Labels
from inlay.tasklib.prediction.task import PhotoTask

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class ImageClassification(PhotoTask):
    name = "image-classification"
    subject = "an image classifier"
    head = Labels
    options = LabelOptions
    outputs = ("logits",)

    def suits(self, model: Pretrained) -> bool:
        if model.is_timm:
            return model.config.get("num_classes") != 0
        return "ForImageClassification" in model.architecture and model.takes_images


TASK = ImageClassification()
