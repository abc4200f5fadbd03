"""Reranking: a cross-encoder's score for a query and a passage, judged by the order that the scores give."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inlay.errors import InputError
from inlay.measures import Arrays, Outcome
from inlay.tasks.prediction.head import Described, Head, Item, sigmoid
from inlay.tasks.prediction.task import PredictionTask

if TYPE_CHECKING:
    from inlay.load.pretrained import Pretrained

_NEAR_TIE = 0.1  # between two logits


class Ranks(Head):
    metric = "order agreement"  # the share of all pairs of items that are in the same order
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.005

    output: str
    is_squashed: bool  # by a sigmoid, as sentence-transformers does unless the model says otherwise

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 2)
        if model.outputs[output][-1] != 1:
            raise InputError(f"{model.files.name} gives several scores for a pair.", "use --task text-classification")
        config = model.files.config
        saved = model.files.settings("config_sentence_transformers.json") | (config.get("sentence_transformers") or {})
        activation = saved.get("activation_fn") or config.get("sbert_ce_default_activation_function") or "Sigmoid"
        return cls(output=output, is_squashed=str(activation).endswith("Sigmoid"))

    def read(self, inputs: Arrays, outputs: Arrays) -> float:
        return float(outputs[self.output][0, 0])

    def answer(self, item: Item, reading: float) -> dict[str, Any]:
        return {"score": float(sigmoid(np.array(reading))) if self.is_squashed else reading}

    def instructions(self) -> str:
        score = f"{'the sigmoid of ' * self.is_squashed}{json.dumps(self.output)}"
        return f"Tokenize the query and the passage as a pair. Their score is {score}."

    def compare(self, ours: Sequence[float], expected: Sequence[float]) -> list[Outcome]:
        mine = np.array(ours)
        theirs = np.array(expected)
        outcomes = []
        for own, exact in zip(ours, expected, strict=True):
            is_ordered = theirs != exact
            is_same = is_ordered & (np.sign(own - mine) == np.sign(exact - theirs))
            is_tie = is_ordered & ~is_same & (np.abs(exact - theirs) < _NEAR_TIE)
            outcomes.append(Outcome(int(is_same.sum()), int(is_ordered.sum()), int(is_tie.sum()), (own - exact) ** 2))
        return outcomes


class Reranking(PredictionTask):
    name = "reranking"
    subject = "a reranker"
    takes = "text"
    head = Ranks
    outputs = ("logits",)
    texts_an_item = range(2, 3)

    def suits(self, model: Pretrained) -> bool:
        has_one_score = len(model.labels) == 1 and model.config.get("problem_type") != "regression"
        return model.architecture.endswith("ForSequenceClassification") and has_one_score and model.takes_text


TASK = Reranking()
