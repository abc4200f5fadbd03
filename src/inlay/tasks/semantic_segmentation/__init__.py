"""Semantic segmentation: a label for each pixel of a photo."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.options import LabelOptions
from inlay.tasklib.prediction.task import PhotoTask
from inlay.tasks.semantic_segmentation.segments import Segments

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class SemanticSegmentation(PhotoTask):
    name = "semantic-segmentation"
    subject = "a segmenter"
    head = Segments
    options = LabelOptions
    outputs = ("logits",)
    sees_whole_photo = True

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForSemanticSegmentation") and model.takes_images


TASK = SemanticSegmentation()
