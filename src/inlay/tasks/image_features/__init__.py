"""Image features: one vector for a photo."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from inlay.graph.arrays import Array
from inlay.load.pytorch.messages import FEATURES
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import AnswersInGraph
from inlay.tasklib.prediction.task import PhotoTask
from inlay.tasklib.prediction.vectors import Vectors, output_embedding

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph
    from inlay.load.models.pretrained import Pretrained


class Features(Vectors, AnswersInGraph):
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

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        output = outputs[self.output]
        vector = output[0].astype("float32")
        if output.rank == 4:
            vector = vector.mean(1, 2)
        elif output.rank == 3:
            vector = vector[0]
        output_embedding(host, vector)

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
