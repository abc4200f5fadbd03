"""Text embedding: one vector for a text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.models.sentence_modules import MODULES
from inlay.load.pytorch.messages import FEATURES
from inlay.tasklib.prediction.task import PredictionRunner, TextTask
from inlay.tasklib.verbs import Embeds
from inlay.tasks.text_embedding.pooling import Pooling

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained


class EmbeddingRunner(PredictionRunner, Embeds):
    """Its predictions are what OpenAI's route for embeddings serves."""


class TextEmbedding(TextTask):
    name = "text-embedding"
    subject = "a model of text embeddings"
    runner = EmbeddingRunner
    head = Pooling
    outputs = (FEATURES,)
    sentence_model_type = "SentenceTransformer"
    rank = 20  # A model that takes photos too gives theirs, unless --task says otherwise.

    def suits(self, model: Pretrained) -> bool:
        is_bare = model.architecture.endswith(("Model", "ModelWithProjection"))
        return (is_bare or model.has(MODULES)) and model.takes_text


TASK = TextEmbedding()
