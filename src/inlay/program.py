"""A program: what a task makes of a model, and what every later step works on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import onnx_ir as ir

from inlay.bundle.manifest import Calibration, Origin, StoredComponent, StoredStage, StoredTensor
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.encodings import Encoding
from inlay.graph.infer import draws_random_numbers
from inlay.graph.opaque import Completer
from inlay.graph.operators import clamped_range
from inlay.graph.tensors import TensorSpec
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryReply
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Samples
from inlay.load.samples.survey import Survey
from inlay.measures import Measure
from inlay.results import Precision, StateKind
from inlay.tflite.objects import Flatbuffer
from inlay.verdicts import Judgement


@dataclass(eq=False)
class Component:
    """One named graph, at fixed shapes. The steps change `model` in place."""

    name: str
    model: ir.Model
    source: Origin
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    encodings: dict[str, Encoding] = field(default_factory=dict)  # those of a model that came quantized, by tensor
    choices: dict[str, Precision | Literal["cpu"]] = field(default_factory=dict)  # the recipe's, by node
    cut_at: Sequence[str] = ()  # the tensors at which the recipe starts a new stage
    operators: dict[str, str] = field(default_factory=dict)  # of the nodes of the user's file, by name
    reference: Reference | None = None
    measure: Measure | None = None  # the task's own. With none, the outputs are judged by their decibels.
    samples: Samples | None = None  # for calibration
    survey: Survey | None = None  # of those samples
    typical_input: dict[str, Array] | None = None  # a better made-up sample than a random one
    parts: dict[str, dict[str, Array]] = field(
        default_factory=dict
    )  # of each output that joins several: where they lie
    bounded: Collection[str] = ()  # the outputs that a Sigmoid or a Tanh keeps within 1
    fixed: dict[str, Array] = field(default_factory=dict)  # the inputs that have become constants
    tflite: Flatbuffer | None = None  # the file that it was read from, whose inputs and outputs keep their layout
    is_whole: bool = True  # It was not cut, and has all its inputs.
    state: StateKind | None = None  # if it keeps any from run to run

    @property
    def file_name(self) -> str:
        return Path(self.source.name).name

    @property
    def fixed_values(self) -> dict[str, list[float]]:
        return {name: array.ravel().tolist() for name, array in self.fixed.items()}

    def stored(self, stages: Sequence[StoredStage], encodings: Mapping[str, Encoding] | None = None) -> StoredComponent:
        """The component's record in the manifest. `encodings` are those in which the NPU holds its inputs."""
        return StoredComponent(
            source=self.source,
            stages=tuple(stages),
            inputs=tuple(self._stored_input(spec, (encodings or {}).get(spec.name)) for spec in self.inputs),
            outputs=tuple(map(StoredTensor.of, self.outputs)),
            fixed=self.fixed_values,
            state=self.state,
        )

    def _stored_input(self, spec: TensorSpec, encoding: Encoding | None) -> StoredTensor:
        calibrated = self.survey.ranges.get(spec.name) if self.survey else None
        tensor = StoredTensor.of(spec).changed(calibrated=calibrated)
        value = next((value for value in self.model.graph.inputs if value.name == spec.name), None)
        if encoding is None or value is None:
            return tensor
        # An end is no limit where the model itself clamps the input, or where the build meant it to saturate, as a mask
        # does.
        low, high = encoding.span
        step = float(encoding.scale)
        least, most = clamped_range(value)
        seen_low, seen_high = calibrated or (0, 0)
        if least < low - step and seen_low > low - step:
            tensor = tensor.changed(lowest=low)
        if most > high + step and seen_high < high + step:
            tensor = tensor.changed(highest=high)
        return tensor

    def open_reference(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """What runs the model as the user gave it."""
        assert self.reference is not None, "only its task can judge a component that the task placed"
        run = self.reference.open()
        return lambda inputs: run({**self.fixed, **inputs})

    def runnable(self, model: ir.Model) -> tuple[ir.Model, Completer]:
        """A copy of one of the component's graphs that ONNX Runtime can run, and what makes its inputs of a sample.
        Any state starts anew."""
        return (self.reference or Reference(model)).runnable(model, self.fixed)

    def is_random(self, sample: Mapping[str, Array]) -> bool:
        """Whether two runs of the user's model on this sample differ. Noise that is scaled by zero is none."""
        if not any(map(draws_random_numbers, ir.traversal.RecursiveGraphIterator(self.model.graph))):
            return False
        run = self.open_reference()
        first, *others = (run(sample) for _ in range(4))
        return not all(np.array_equal(first[name], other[name]) for other in others for name in first)


@dataclass
class Reference:
    """The float graph that a component's results are held to."""

    model: ir.Model

    def open(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        return CpuModel(self.model.clone()).run

    def runnable(self, model: ir.Model, fixed: Mapping[str, Array]) -> tuple[ir.Model, Completer]:
        return model.clone(), Completer()


class LibraryComparison(Protocol):
    """Holds a build to the model's own library. `load/pytorch/library.py` shows how a task writes one."""

    def inquiry(self, program: Program) -> Inquiry | None:
        """What to ask the library, once the program has its samples."""

    def findings(self, program: Program, reply: LibraryReply, loader: Any) -> list[Judgement]:
        """What the reply shows of the program, and of the finished bundle that a `Loader` has."""


@dataclass
class Program:
    models: list[Any]
    sources: Sequence[Origin]  # one for each model of the recipe
    recipe: Recipe  # with the defaults that the task has settled
    settings: dict[str, Any] = field(default_factory=dict)  # what the task needs to run the bundle, for the manifest
    files: dict[str, bytes] = field(default_factory=dict)  # that travel with the graphs, such as a tokenizer
    config_folder: Path | None = None  # holds config files of the user's, whose settings the bundle's take over
    calibration: Calibration = field(default_factory=lambda: Calibration(file=None, sha256=""))
    # The chip's compiler takes a TFLite file's operators that Inlay cannot read.
    passes_operators_through: bool = False
    # What is known of the way from a raw item to the graph's inputs, and from its outputs to the answer, such as that
    # the preprocessing is a guess. No comparison of graphs can show it, so it bounds every verdict on the bundle.
    findings: list[Judgement] = field(default_factory=list)
    comparison: LibraryComparison | None = None  # It adds to the findings, where that library is installed.
    warnings: list[str] = field(default_factory=list)

    @property
    def components(self) -> list[Component]:
        components = []
        for model in self.models:
            components += model.components
        return components
