"""Reranking: a cross-encoder's score for a query and a passage, judged by the order that the scores give."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.models.sentence_modules import read_sentence_model, torch_class
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import AnswersInGraph, Head, sigmoid
from inlay.tasklib.prediction.task import PredictionRunner, TextTask
from inlay.tasklib.verbs import Reranks

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph
    from inlay.load.models.pretrained import Pretrained

# Two logits that are closer than this are nearly a tie.
_NEAR_TIE = 0.1


class Ranks(Head, AnswersInGraph):
    """The measure is the fraction of all pairs of items that both models put in the same order."""

    metric = "order agreement"
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.005
    doubtful_loss = 0.125

    output: str
    # The score is then the logit's sigmoid, as in sentence-transformers unless the model says otherwise.
    is_squashed: bool

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 2)
        if model.outputs[output][-1] != 1:
            raise InputError(f"{model.files.name} gives several scores for a pair.", "use --task text-classification")
        config = model.files.config
        path = (
            read_sentence_model(model.files, "CrossEncoder").activation_fn
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        activation = torch_class(path or "torch.nn.Sigmoid")
        if activation not in ("Sigmoid", "Identity"):
            raise InputError(
                f'"activation_fn" of {model.files.name} is {path}, and Inlay has only Sigmoid and Identity.',
                "build it with --task tensors, and apply that function yourself",
            )
        return cls(output=output, is_squashed=activation == "Sigmoid")

    def read(self, inputs: Arrays, outputs: Arrays) -> float:
        return float(outputs[self.output][0, 0])

    def answer(self, item: Item, reading: float) -> dict[str, Any]:
        score = reading
        if self.is_squashed:
            score = float(sigmoid(np.array(reading)))
        return {"score": score, "logit": reading}

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        logit = outputs[self.output][0].astype(np.float64)
        score = logit
        if self.is_squashed:
            score = logit.op("Sigmoid")
        host.output("score", score, [1], "How well the passage answers the query.")
        host.output("logit", logit, [1], "The model's own number, before any sigmoid.")

    def instructions(self) -> str:
        score = json.dumps(self.output)
        if self.is_squashed:
            score = f"the sigmoid of {score}"
        return f"Tokenize the query and the passage as a pair. Their score is {score}."

    def compare(self, ours: Sequence[float], expected: Sequence[float]) -> list[Outcome]:
        """Each item is held against all of the others, in n log n time."""
        mine = np.array(ours, np.float64)
        theirs = np.array(expected, np.float64)
        # A pair is counted at the item that float puts higher. With both signs turned, it is counted at the other.
        ordered, same, ties = _pairs_below(mine, theirs) + _pairs_below(-mine, -theirs)
        losses = np.square(mine - theirs)
        outcomes = []
        for index, loss in enumerate(losses.tolist()):
            outcomes.append(Outcome(int(same[index]), int(ordered[index]), int(ties[index]), loss))
        return outcomes


def _pairs_below(mine: Array, theirs: Array) -> Array:
    """For each item: how many float puts below it, how many of those we do too, and the near ties among the rest."""
    order = np.argsort(theirs)
    below = np.searchsorted(theirs[order], theirs, side="left")
    far_below = np.minimum(np.searchsorted(theirs[order], theirs - _NEAR_TIE, side="right"), below)
    ranks = np.searchsorted(np.sort(mine), mine)
    same = _lower_among_first(ranks[order], below, ranks)
    far_and_same = _lower_among_first(ranks[order], far_below, ranks)
    ties = (below - far_below) - (same - far_and_same)
    return np.stack([below, same, ties])


def _lower_among_first(values: Array, counts: Array, limits: Array) -> Array:
    """For each count and limit, how many of the first so many `values` are lower than it. All are below their length.

    The first `count` values are whole blocks, one for each set bit of `count`, and a sorted block can be searched.
    """
    size = len(values)
    lower = np.zeros(size, np.int64)
    for bit in range(size.bit_length()):
        # One sort orders every block, as each block's keys lie above those of the one before.
        keys = np.sort((np.arange(size) >> bit) * size + values)
        block = (counts >> bit) - 1
        block_start = block << bit
        in_block = np.searchsorted(keys, block * size + limits) - block_start
        has_block = (counts >> bit) & 1
        lower += np.where(has_block, in_block, 0)
    return lower


class RerankingRunner(PredictionRunner, Reranks):
    """Its predictions are what the server's route for reranking sorts."""


class Reranking(TextTask):
    name = "reranking"
    subject = "a reranker"
    runner = RerankingRunner
    head = Ranks
    outputs = ("logits",)
    takes = Text(texts_per_item=range(2, 3))
    sentence_model_type = "CrossEncoder"

    def suits(self, model: Pretrained) -> bool:
        has_one_score = len(model.labels) == 1 and model.config.get("problem_type") != "regression"
        return model.architecture.endswith("ForSequenceClassification") and has_one_score and model.takes_text


TASK = Reranking()
