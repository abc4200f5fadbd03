"""A label for a whole photo or text, judged by how often it is float's."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import (
    LABELS_ARE,
    NEAR_TIE,
    AnswersInGraph,
    Head,
    divergence,
    is_near_tie,
    output_labels,
    sigmoid,
    softmax,
)

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

_RUNNERS_UP = 5
# Two scores are the same if they differ by at most this fraction of float's, or of 1 if that is more.
_SAME_SCORE = 0.05
# With so many items `is_luck` can tell what a loss does to the labels, so more of it may be spent. ImageNet's
# classifiers keep 97 or 98% of their labels at this loss.
_ENOUGH_ITEMS = 32
_LOSS_WITH_ENOUGH_ITEMS = 0.015


class Labels(Head, AnswersInGraph):
    metric = "label agreement"
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.002
    doubtful_loss = 0.05
    labelled_metric = "top-1"

    output: str
    labels: tuple[str, ...]
    activation: Literal["softmax", "sigmoid", "none"]
    # The graph ends in its softmax, so the output holds probabilities already.
    is_activated: bool = False

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 2)
        count = model.shape(output)[-1]
        if model.published is None:
            model.require_real_numbers(output)
            last_step = model.graph.last_steps[output].op_type
            is_activated = last_step in ("Sigmoid", "Softmax")
            is_independent = last_step == "Sigmoid" or count == 1
            return cls(
                output=output,
                labels=model.labels_of_a_file(count),
                activation="sigmoid" if is_independent else "softmax",
                is_activated=is_activated,
            )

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
        if self.is_activated:
            return logits.astype(np.float64).clip(0, 1)
        if self.activation == "softmax":
            return softmax(logits)
        if self.activation == "sigmoid":
            return sigmoid(logits)
        return logits

    def answer(self, item: Item, reading: Array) -> dict[str, Any]:
        order = np.argsort(-reading, kind="stable")[:_RUNNERS_UP]
        top = [{"label": self.labels[index], "score": float(reading[index])} for index in order]
        return {**top[0], "top": top}

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        logits = outputs[self.output][0].astype(np.float64)
        if self.is_activated:
            logits = logits.clip(0, 1)
        count = min(_RUNNERS_UP, len(self.labels))
        # The logits give the order, as the runtime's softmax does not keep equal ones equal to the last bit.
        _, indices = logits.top(count)
        scores = logits
        if not self.is_activated and self.activation != "none":
            scores = logits.op(self.activation.capitalize())
        output_labels(host, self.labels, indices, count, "The likeliest labels, from the best.")
        host.output("scores", scores[indices], [count], "Their scores.")

    def instructions(self) -> str:
        if self.activation == "none" or self.is_activated:
            scores = "are the scores"
        else:
            scores = f"become scores by a {self.activation}"
        return f"The values of {json.dumps(self.output)} {scores}, one for each label. {LABELS_ARE}"

    def compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Outcome]:
        return [self._outcome(mine, theirs) for mine, theirs in zip(ours, expected, strict=True)]

    def loss_to_spend(self, items: int) -> float:
        if self.activation == "softmax" and items >= _ENOUGH_ITEMS:
            return _LOSS_WITH_ENOUGH_ITEMS
        return self.allowed_loss

    def is_luck(self, ours: Sequence[Array], expected: Sequence[Array]) -> bool:
        """Each item's error in the lead of its best label is held to the lead of every other item."""
        if self.activation != "softmax" or len(self.labels) < 2:
            return False
        leads = []
        errors = []
        for mine, theirs in zip(ours, expected, strict=True):
            pair = np.argsort(theirs)[-2:]
            lead = _lead(theirs[pair])
            leads.append(lead)
            errors.append(abs(_lead(mine[pair]) - lead))
        is_clear = np.array(leads) > -math.log(NEAR_TIE)
        # An error goes against the best label half of the time.
        changed = np.mean((np.array(errors)[:, None] > leads) & is_clear) / 2
        return bool(changed > 1 - self.good)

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


def _lead(pair: Array) -> float:
    """The logarithm of the ratio of the second probability to the first."""
    second_best, best = np.log(np.maximum(pair, 1e-9))
    return float(best - second_best)
