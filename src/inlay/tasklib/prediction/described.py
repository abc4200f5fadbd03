"""What a head is told of the model that is being built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.options import Detector

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained
    from inlay.tflite.objects import Operator


@dataclass(frozen=True)
class LastStep:
    """The operator that computes an output, before any that only reshape or convert it."""

    op_type: str
    gives_integers: bool
    # An ArgMax chooses among so many.
    choices: int | None = None


@dataclass(frozen=True)
class PhotoGraph:
    """What the graph of a model that takes a photo shows of itself."""

    input: TensorSpec
    last_steps: Mapping[str, LastStep]
    # It gives the float model's outputs for a made-up photo.
    trial_outputs: Callable[[], Mapping[str, Array]]
    # This is the file's TFLite_Detection_PostProcess, if it ends in one.
    detection_operator: Operator | None


@dataclass(frozen=True)
class Described:
    name: str
    # A lone file has none.
    published: Pretrained | None
    # Each output has its shape.
    outputs: Mapping[str, tuple[int | None, ...]]
    known_labels: Mapping[int, str]
    warnings: list[str]
    # A head adds its own files to these.
    bundle_files: dict[str, bytes]
    photo_graph: PhotoGraph | None = None
    # This is what the file and the recipe say of a detector's outputs.
    detector: Detector | None = None

    @property
    def files(self) -> Pretrained:
        assert self.published is not None, "only a task of photos takes a lone file"
        return self.published

    @property
    def graph(self) -> PhotoGraph:
        assert self.photo_graph is not None, "only a task of photos asks for it"
        return self.photo_graph

    def output(self, names: Sequence[str], *ranks: int) -> str:
        """The first of these outputs that the model has, or else its first output, if that has such a rank."""
        present = [name for name in names if name in self.outputs]
        if not present:
            present = list(self.outputs)
        name = present[0]
        shape = self.outputs[name]
        if len(shape) not in ranks or None in shape:
            raise InputError(f'{self.name} gives no "{names[0]}" that the task can read.', "name another --task")
        return name

    def require_real_numbers(self, output: str) -> None:
        if self.graph.last_steps[output].gives_integers:
            raise InputError(f'"{output}" of {self.name} holds integers, and not scores.', "add --task tensors")

    def shape(self, output: str) -> tuple[int, ...]:
        """Of an output whose sizes are all fixed."""
        return tuple(size or 0 for size in self.outputs[output])

    def labels(self, count: int | None) -> tuple[str, ...]:
        return tuple(self.known_labels.get(index, f"LABEL_{index}") for index in range(count or 0))

    def labels_of_a_file(self, count: int) -> tuple[str, ...]:
        """A list of another length than the model's is for another model, or is off by a background label."""
        if not self.published and self.known_labels and len(self.known_labels) != count:
            raise InputError(
                f"{self.name} tells {count:,} labels apart, and {len(self.known_labels):,} are listed for it.",
                'give one for each, the background too if it has one, as "labels" in a --recipe',
            )
        return self.labels(count)
