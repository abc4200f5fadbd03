"""A program: what a task makes of a model, and what every later step works on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import onnx_ir as ir

from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Calibration, Origin, StoredComponent, StoredStage, StoredTensor
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.encodings import Encoding
from inlay.graph.tensors import TensorSpec
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples
from inlay.results import Precision


@dataclass(eq=False)
class Component:
    """One named graph, at fixed shapes. The steps change `model` in place."""

    name: str
    model: ir.Model
    source: Origin
    # Set by a task that wrote the graph in the back end's own form, so that it is neither rewritten nor split:
    # it runs on the host's CPU, or on the chip, or is for the chip's form but only `verify` runs it.
    placed: Literal["host", "chip", "verify"] | None = None
    binary: str = "npu"  # Components that have the same name here are compiled together, and share their weights.
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    encodings: dict[str, Encoding] = field(default_factory=dict)  # those of a model that came quantized, by tensor
    choices: dict[str, Precision | Literal["cpu"]] = field(default_factory=dict)  # the recipe's, by node
    cut_at: Sequence[str] = ()  # the tensors at which the recipe starts a new stage
    operators: dict[str, str] = field(default_factory=dict)  # of the nodes of the user's file, by name
    reference: Reference | None = None
    samples: Samples | None = None  # for calibration
    is_tflite: bool = False  # It was read from such a file, whose inputs and outputs keep their layout.

    @property
    def file_name(self) -> str:
        return Path(self.source.name).name

    def stored(self, stages: Sequence[StoredStage]) -> StoredComponent:
        """The component's record in the manifest."""
        inputs, outputs = (tuple(map(StoredTensor.of, side)) for side in (self.inputs, self.outputs))
        return StoredComponent(source=self.source, stages=tuple(stages), inputs=inputs, outputs=outputs)

    def open_reference(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """What runs the model as the user gave it."""
        assert self.reference is not None, "only its task can judge a component that the task placed"
        return self.reference.open()


@dataclass
class Reference:
    """The float graph that a component's results are held to."""

    model: ir.Model

    def open(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        return CpuModel(self.model.clone()).run


class LayerFeed(Protocol):
    """Weights that are too large to hold at once. The graphs only name them, and get them a layer at a time."""

    precision: str
    bits_per_weight: float | None
    reused_steps: int

    def quantize(self, draft: Draft) -> None:
        """Calibrate and round every layer, into the draft's weight files."""

    def quantized(self, component: Component) -> ir.Model:
        """A quantized copy of the component's graph, which refers to those files."""


@dataclass
class Program:
    components: list[Component]
    sources: Sequence[Origin]  # one for each model of the recipe
    recipe: Recipe  # with the defaults that the task has settled
    settings: dict[str, Any] = field(default_factory=dict)  # what the task needs to run the bundle, for the manifest
    files: dict[str, bytes] = field(default_factory=dict)  # that travel with the graphs, such as a tokenizer
    config_folder: Path | None = None  # holds config files of the user's, whose settings the bundle's take over
    calibration: Calibration = field(default_factory=lambda: Calibration(file=None, sha256=""))
    layers: LayerFeed | None = None  # If there is one, the task has placed every component.
    warnings: list[str] = field(default_factory=list)

    @property
    def weights_held(self) -> int:
        """How many weights the graphs hold, counting those that they share once."""
        tensors = [value.const_value for each in self.components for value in each.model.graph.initializers.values()]
        return sum({id(tensor): tensor.size for tensor in tensors if tensor is not None}.values())
