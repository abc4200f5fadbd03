"""A label for a whole photo or text, judged by how often it is float's."""

import json
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.prediction.head import LABELS_ARE, Described, Head, divergence, is_near_tie, sigmoid, softmax

_RUNNERS_UP = 5
# Two scores are the same if they differ by at most this fraction of float's, or of 1 if that is more.
_SAME_SCORE = 0.05


class Labels(Head):
    metric = "label agreement"
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.002

    output: str
    labels: tuple[str, ...]
    activation: Literal["softmax", "sigmoid", "none"]

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 2)
        count = model.outputs[output][-1]
        problem = model.files.config.get("problem_type")
        if problem == "regression":
            activation = "none"
        elif problem == "multi_label_classification" or count == 1:
            activation = "sigmoid"
        else:
            activation = "softmax"
        return cls.model_validate({"output": output, "labels": model.labels(count), "activation": activation})

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        logits: Array = outputs[self.output][0]
        if self.activation == "softmax":
            return softmax(logits)
        if self.activation == "sigmoid":
            return sigmoid(logits)
        return logits

    def answer(self, item: Item, reading: Array) -> dict[str, Any]:
        order = np.argsort(-reading, kind="stable")[:_RUNNERS_UP]
        top = [{"label": self.labels[index], "score": float(reading[index])} for index in order]
        return {**top[0], "top": top}

    def instructions(self) -> str:
        if self.activation == "none":
            scores = "are the scores"
        else:
            scores = f"become scores by a {self.activation}"
        return f"The values of {json.dumps(self.output)} {scores}, one for each label. {LABELS_ARE}"

    def compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Outcome]:
        return [self._outcome(mine, theirs) for mine, theirs in zip(ours, expected, strict=True)]

    def _outcome(self, ours: Array, expected: Array) -> Outcome:
        if self.activation == "softmax":
            is_same = ours.argmax() == expected.argmax()
            is_tie = not is_same and bool(is_near_tie(expected, ours.argmax()))
            return Outcome(int(is_same), 1, int(is_tie), float(divergence(ours, expected)))
        # Each label stands by itself.
        gaps = np.abs(ours - expected) / np.maximum(np.abs(expected), 1)
        is_close = gaps.max() <= _SAME_SCORE
        if self.activation == "none":
            is_same = is_close
        else:
            is_same = ((ours > 0.5) == (expected > 0.5)).all()
        is_tie = is_close and not is_same
        return Outcome(int(is_same), 1, int(is_tie), float(2 * np.square(gaps).max()))
