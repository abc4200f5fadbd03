"""What every block is: a branch that reads the normalized residual stream, and adds its result to that stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.layer import Layer
from inlay.models.rotation import Rotation

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig
    from inlay.models.decoder import DecoderBuilder


class Traced(NamedTuple):
    """A tensor of the forward pass, and how the loss moves with it."""

    value: Floats
    gradient: Floats


# From the gradient at the input of a block's `writer`, the block's tensors by their names within a layer. The result of
# each of its `readers` is among them.
Backward = Callable[[Floats], dict[str, Traced]]


class Neurons(NamedTuple):
    """The tensor that an MLP's writer reads, and the earliest place where multiplying by a number scales it."""

    name: str
    scaled_in: str  # the node, by its result
    operand: int
    factor: str  # the tensor or the projection that gives that operand


class Positions(NamedTuple):
    """What a sequence's positions give attention: the rows of the RoPE tables, and the additive mask."""

    rope: tuple[Floats, Floats] | None  # cos and sin
    rotated_size: int
    mask: Floats


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    name: ClassVar[str]  # also that of its input norm among a layer's weights
    readers: ClassVar[tuple[str, ...]]  # the projections that read the normalized stream
    writer: ClassVar[str]  # the projection whose result is added to the stream
    neurons: ClassVar[Neurons | None] = None

    norm_module: str  # the input norm's name in a checkpoint
    post_norm_module: str | None = None  # that of a norm after the writer

    @property
    def post(self) -> str:
        """The name of the norm after the writer, and of the matrix that its scale becomes in a rotated basis."""
        return f"{self.name}_post"

    @abstractmethod
    def modules(self) -> dict[str, tuple[str, ...]]:
        """Each linear module of a checkpoint's layer, and the projections that lie one below the other in it."""

    @abstractmethod
    def projection_shapes(self, config: DecoderConfig) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each projection."""

    def norms(self, config: DecoderConfig) -> dict[str, tuple[str, int]]:
        """Each norm module of a checkpoint's layer, with its name here and its size."""
        named = ((self.norm_module, self.name), (self.post_norm_module, self.post))
        return {module: (name, config.hidden_size) for module, name in named if module}

    @abstractmethod
    def graph(self, builder: DecoderBuilder, layer: int, normed: ir.Value) -> ir.Value:
        """Add the block's nodes, and return the writer's result."""

    @abstractmethod
    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        """Compute the input of the `writer` in NumPy, as the graph does, and return it with the backward pass."""

    def rotate(self, layer: Layer, rotation: Rotation) -> None:
        """Read and write the stream in a rotated basis. The norm's scale moves into the readers, as only an RMS norm
        with no scale is the same in every basis."""
        scale = layer.norms.pop(self.name)
        for name in self.readers:
            layer.matrices[name] = rotation.fold_into_reader(layer.matrices[name], scale)
        if self.post_norm_module:
            # No matrix follows this norm, so its scale becomes one, between two bases. With the same one on both
            # sides the diagonal would dwarf the rest, and take all of the bits.
            scale = layer.norms.pop(self.post)
            inner = Rotation(len(scale), seed=1)
            layer.matrices[self.post] = inner(rotation(np.diag(scale)).T)
            rotation = inner
        layer.matrices[self.writer] = rotation(layer.matrices[self.writer].T).T
        if self.writer in layer.biases:
            layer.biases[self.writer] = rotation(layer.biases[self.writer])
