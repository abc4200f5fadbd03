"""Image features: one vector for a photo."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Self

from inlay.graph.arrays import Array
from inlay.load.pytorch.messages import FEATURES
from inlay.measures import Arrays
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.task import PhotoTask
from inlay.tasklib.prediction.vectors import Vectors

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class Features(Vectors):
    output: str

    @classmethod
    def of(cls, model: Described) -> Self:
        return cls(output=model.output([FEATURES, "image_embeds", "pooler_output", "last_hidden_state"], 2, 3, 4))

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        """Where the model pools nothing itself: a transformer's class token, or the mean of a feature map."""
        vector: Array = outputs[self.output][0]
        if vector.ndim == 3:
            vector = vector.mean(axis=(1, 2))
        elif vector.ndim == 2:
            vector = vector[0].copy()
        return vector

    def instructions(self) -> str:
        return (
            f"The photo's vector is {json.dumps(self.output)}. If that has three axes, it is the first token's; "
            "if four, the mean over height and width."
        )


class ImageFeatures(PhotoTask):
    name = "image-features"
    subject = "an image encoder"
    head = Features
    outputs = (FEATURES,)
    rank = 10  # A model of timm's that has classes is a classifier.

    def suits(self, model: Pretrained) -> bool:
        return model.is_timm or (model.architecture.endswith(("Model", "ModelWithProjection")) and model.takes_images)


TASK = ImageFeatures()
