"""What one task makes of a graph's outputs: its answer, and its measure against float."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.measures import Measure
from inlay.tasklib.modalities.encoder import Item

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained

# Two probabilities are nearly a tie if the lower is at least this fraction of the higher.
NEAR_TIE = 0.85
LABELS_ARE = 'The labels are in inlay.json, under "task" and "labels".'


@dataclass(frozen=True)
class Described:
    """A model that is being built."""

    files: Pretrained
    # Each output has its shape.
    outputs: Mapping[str, tuple[int | None, ...]]
    known_labels: Mapping[int, str]
    warnings: list[str]
    # A head adds its own files to these.
    bundle_files: dict[str, bytes]

    def output(self, names: Sequence[str], *ranks: int) -> str:
        """The first of these outputs that the model has, or else its first output, if that has such a rank."""
        present = [name for name in names if name in self.outputs]
        if not present:
            present = list(self.outputs)
        name = present[0]
        shape = self.outputs[name]
        if len(shape) not in ranks or None in shape:
            raise InputError(f'{self.files.name} gives no "{names[0]}" that the task can read.', "name another --task")
        return name

    def labels(self, count: int | None) -> tuple[str, ...]:
        return tuple(self.known_labels.get(index, f"LABEL_{index}") for index in range(count or 0))


class Head(BaseModel, Measure):
    """The part of a task that comes after the graph. Its fields are the task's settings in the manifest."""

    model_config = ConfigDict(frozen=True)
    needs_words: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def of(cls, model: Described) -> Self: ...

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
