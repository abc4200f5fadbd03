"""What every block is: a branch that reads the normalized residual stream, and adds its result to that stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.layer import Layer
from inlay.models.rotation import Rotation

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig
    from inlay.models.decoder import DecoderBuilder

# From the gradient at the input of a block's `writer`, the gradient at the output of each of its `readers`.
Backward = Callable[[Floats], dict[str, Floats]]


class Positions(NamedTuple):
    """What a sequence's positions give attention: the rows of the RoPE tables, and the additive mask."""

    cos: Floats
    sin: Floats
    mask: Floats


class Block(ABC):
    name: ClassVar[str]  # also that of its input norm among a layer's weights
    norm_module: ClassVar[str]  # the input norm's name in a checkpoint
    readers: ClassVar[tuple[str, ...]]  # the projections that read the normalized stream
    writer: ClassVar[str]  # the projection whose result is added to the stream

    @abstractmethod
    def modules(self) -> dict[str, tuple[str, ...]]:
        """Each linear module of a checkpoint's layer, and the projections that lie one below the other in it."""

    @abstractmethod
    def projection_shapes(self, config: DecoderConfig) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each projection."""

    def norms(self, config: DecoderConfig) -> dict[str, tuple[str, int]]:
        """Each norm module of a checkpoint's layer, with its name here and its size."""
        return {self.norm_module: (self.name, config.hidden_size)}

    @abstractmethod
    def graph(self, builder: DecoderBuilder, layer: int, normed: ir.Value) -> ir.Value:
        """Add the block's nodes, and return what it adds to the stream."""

    @abstractmethod
    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        """Compute the input of the `writer` in NumPy, as the graph does, and return it with the backward pass."""

    def rotate(self, layer: Layer, rotation: Rotation) -> None:
        """Read and write the stream in a rotated basis. The norm's scale moves into the readers, as only an RMS norm
        with no scale is the same in every basis."""
        scale = layer.norms.pop(self.name)
        for name in self.readers:
            layer.matrices[name] = rotation.fold_into_reader(layer.matrices[name], scale)
        layer.matrices[self.writer] = rotation(layer.matrices[self.writer].T).T
        if self.writer in layer.biases:
            layer.biases[self.writer] = rotation(layer.biases[self.writer])
