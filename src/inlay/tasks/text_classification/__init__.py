"""Text classification: a label for a text, or for a pair of texts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.tasklib.modalities.text import Text
from inlay.tasklib.prediction.labels import Labels
from inlay.tasklib.prediction.task import TextTask

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class TextClassification(TextTask):
    name = "text-classification"
    subject = "a text classifier"
    head = Labels
    outputs = ("logits",)
    takes = Text(texts_per_item=range(1, 3))
    sentence_model_type = "CrossEncoder"
    rank = 10  # A reranker has the same architecture, and is asked first.

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForSequenceClassification") and model.takes_text


TASK = TextClassification()
