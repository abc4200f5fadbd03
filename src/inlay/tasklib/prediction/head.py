"""What one task makes of a graph's outputs: its answer, and its measure against float."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from inlay.graph.arrays import Array
from inlay.measures import Measure
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.prediction.described import Described

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

# Two probabilities are nearly a tie if the lower is at least this fraction of the higher.
NEAR_TIE = 0.85
LabelledMetric = Literal["top-1", "mAP", "mIoU"]
LABELS_ARE = 'The labels are in inlay.json, under "task" and "labels".'


class Head(BaseModel, Measure):
    """The part of a task that comes after the graph. Its fields are the task's settings in the manifest."""

    model_config = ConfigDict(frozen=True)
    needs_words: ClassVar[bool] = False
    # This is what `verify --labels` gives, where it serves the task.
    labelled_metric: ClassVar[LabelledMetric | None] = None

    @classmethod
    @abstractmethod
    def of(cls, model: Described) -> Head: ...

    @classmethod
    def stored_kind(cls, settings: Mapping[str, Any]) -> type[Head]:
        """The class of the head that has these settings in a manifest."""
        return cls

    @property
    def label_names(self) -> Sequence[str]:
        return getattr(self, "labels", ())

    @property
    def gives_keypoints(self) -> bool:
        return False

    def for_labels(self) -> Self:
        """The head whose answers are held to the user's labels."""
        return self

    @abstractmethod
    def answer(self, item: Item, reading: Any) -> dict[str, Any]:
        """The item's result, in what JSON can hold."""

    def answer_in_windows(self, windows: Sequence[Item], readings: Sequence[Any]) -> dict[str, Any]:
        """The result of an item that the encoder may have split. It splits only for a head that needs words."""
        (window,) = windows
        return self.answer(window, readings[0])

    @abstractmethod
    def instructions(self) -> str:
        """What `read` and `answer` do, for whoever must do the same in another language."""

    @property
    def file_names(self) -> Sequence[str]:
        """The files of the bundle that it needs."""
        return ()

    def load_files(self, files: Mapping[str, bytes]) -> None:
        """Take the content of the files that `file_names` lists."""


class AnswersInGraph(ABC):
    """A head whose steps an export can hold as a graph."""

    @abstractmethod
    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        """Add what `read` and `answer` do to the graph, with the answer as its outputs."""

    def task_instructions(self) -> list[str]:
        """Where those outputs fall short of the answer, and why."""
        return []


def output_labels(host: HostGraph, labels: Sequence[str], indices: Expr, count: int | str, meaning: str) -> None:
    host.output("labels", host.strings(labels)[indices], [count], meaning)
    host.output("label_ids", indices, [count], "Their indices among the model's labels.")


def softmax(logits: Array) -> Array:
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    probabilities: Array = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities


def sigmoid(logits: Array) -> Array:
    probabilities: Array = 0.5 + 0.5 * np.tanh(logits.astype(np.float64) / 2)
    return probabilities


def divergence(ours: Array, expected: Array) -> Array:
    """Four times the squared Hellinger distance of probabilities along the last axis.

    It equals KL where they are close, and stays finite where they are not.
    """
    distance: Array = 2 * np.square(np.sqrt(ours) - np.sqrt(expected)).sum(axis=-1)
    return distance


def is_near_tie(expected: Array, choice: Array | np.intp) -> Array:
    """Whether the float model gives our choice nearly the probability of its own."""
    chosen = np.take_along_axis(expected, np.expand_dims(choice, -1), -1)[..., 0]
    is_near: Array = chosen >= NEAR_TIE * expected.max(axis=-1)
    return is_near
