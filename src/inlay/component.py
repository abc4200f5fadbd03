"""A component: one graph of a model, and all that the steps know of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from inlay.bundle.manifest import Origin, StoredComponent, StoredStage, StoredTensor
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.encodings import Encoding
from inlay.graph.infer import draws_random_numbers
from inlay.graph.opaque import Completer
from inlay.graph.operators import clamped_range
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.dataset import Samples
from inlay.load.samples.survey import Survey
from inlay.measures import Measure
from inlay.results import NetworkStateKind, Precision
from inlay.tflite.objects import Flatbuffer

# These are the powers of noise against those of signal, by output and then by part. An output of one piece has None.
NoiseRatios = Mapping[str, Mapping[str | None, float]]


@dataclass(eq=False)
class Component:
    """One named graph, at fixed shapes. The steps change `model` in place."""

    name: str
    model: ir.Model
    source: Origin
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    # The encodings of a model that came quantized, by tensor.
    encodings: dict[str, Encoding] = field(default_factory=dict)
    # Of those tensors, these only hold a photo's bytes, and say nothing of how the model was made.
    byte_tensors: set[str] = field(default_factory=set)
    # The precision or place that the recipe asks for, by node.
    choices: dict[str, Precision | Literal["cpu"]] = field(default_factory=dict)
    # The tensors at which the recipe starts a new stage.
    cut_at: Sequence[str] = ()
    # The operator of each node of the user's file, by the node's name.
    operators: dict[str, str] = field(default_factory=dict)
    reference: Reference | None = None
    # A dynamically quantized file is here as it came. Its `reference` has the same weights, and rounds no activation.
    as_published: Reference | None = None
    # For a model that came quantized, this measures how far its own rounding moves its outputs.
    own_noise: Callable[[], NoiseRatios] | None = None
    # The task's own measure. With none, the outputs are judged by their decibels.
    measure: Measure | None = None
    # The calibration samples, and what a look through them has shown.
    samples: Samples | None = None
    survey: Survey | None = None
    # A better made-up sample than a random one.
    typical_input: dict[str, Array] | None = None
    # For each output that joins several tensors, this says where they lie in it.
    parts: dict[str, dict[str, Array]] = field(default_factory=dict)
    # The outputs, and the parts of outputs, that a Sigmoid or a Tanh keeps within 1.
    bounded: Collection[str] = ()
    # The inputs that have become constants.
    fixed: dict[str, Array] = field(default_factory=dict)
    # The file that it was read from, whose inputs and outputs keep their layout.
    tflite: Flatbuffer | None = None
    # Of that file's several signatures, this is the one that it is.
    signature: str | None = None
    # It was not cut, and has all its inputs.
    is_whole: bool = True
    # Where it takes a camera's frames, this is the input that the user's model has.
    input_before_frames: TensorSpec | None = None
    # The kind of state that it keeps from run to run, if it keeps any.
    state: NetworkStateKind | None = None

    @property
    def file_name(self) -> str:
        return Path(self.source.name).name

    def is_same_model_as(self, other: Component) -> bool:
        """Whether the two differ only in their shapes."""
        return (self.source, self.signature) == (other.source, other.signature)

    @property
    def came_quantized(self) -> bool:
        return not self.byte_tensors.issuperset(self.encodings)

    def add_byte_encodings(self, encodings: Mapping[str, Encoding]) -> None:
        self.byte_tensors.update(encodings.keys() - self.encodings.keys())
        self.encodings = {**encodings, **self.encodings}

    @property
    def fixed_values(self) -> dict[str, list[float]]:
        return {name: array.ravel().tolist() for name, array in self.fixed.items()}

    def stored(
        self,
        stages: Sequence[StoredStage],
        encodings: Mapping[str, Encoding] | None = None,
        held_as_integers: Collection[str] = (),
    ) -> StoredComponent:
        """The component's record in the manifest. `encodings` are those in which the NPU holds its inputs."""
        encodings = encodings or {}
        inputs = []
        for spec in self.inputs:
            tensor = self._stored_input(spec, encodings.get(spec.name))
            inputs.append(tensor.changed(is_held_as_integers=spec.name in held_as_integers))
        return StoredComponent(
            source=self.source,
            stages=tuple(stages),
            inputs=tuple(inputs),
            outputs=tuple(StoredTensor.of(spec) for spec in self.outputs),
            fixed=self.fixed_values,
            state=self.state,
        )

    def _stored_input(self, spec: TensorSpec, encoding: Encoding | None) -> StoredTensor:
        calibrated = None
        if self.survey:
            calibrated = self.survey.ranges.get(spec.name)
        tensor = StoredTensor.of(spec).changed(calibrated=calibrated)
        graph_inputs = {value.name: value for value in self.model.graph.inputs}
        value = graph_inputs.get(spec.name)
        if encoding is None or value is None or spec.dtype != "float32":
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

    def shaped(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs among what one of its graphs has given, each in its own shape."""
        return {spec.name: spec.shaped(arrays[spec.name]) for spec in self.outputs}

    def open_reference(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """What runs the model as the user gave it."""
        assert self.reference is not None, "a decoder's graphs are judged together, and have no reference of their own"
        run = self.reference.open()
        return lambda inputs: run({**self.fixed, **inputs})

    def runnable(self, model: ir.Model) -> tuple[ir.Model, Completer]:
        """A copy of one of the component's graphs that ONNX Runtime can run, and what makes its inputs of a sample.

        Any state starts anew.
        """
        return (self.reference or Reference(model)).runnable(model, self.fixed)

    def is_random(self, sample: Mapping[str, Array]) -> bool:
        """Whether two runs of the user's model on this sample differ. Noise that is scaled by zero is none."""
        if not any(map(draws_random_numbers, ir.traversal.RecursiveGraphIterator(self.model.graph))):
            return False
        run = self.open_reference()
        first = run(sample)
        for _ in range(3):
            again = run(sample)
            if not all(np.array_equal(first[name], again[name]) for name in first):
                return True
        return False


@dataclass
class Reference:
    """The float graph that a component's results are held to."""

    model: ir.Model

    def open(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        return CpuModel(self.model.clone()).run

    def runnable(self, model: ir.Model, fixed: Mapping[str, Array]) -> tuple[ir.Model, Completer]:
        return model.clone(), Completer()
