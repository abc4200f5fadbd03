"""What every block is: a branch that reads the normalized residual stream, and adds its result to that stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.blocks.storage import StateStorage
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.rotation import Rotation
from inlay.models.states import StateSpec


class Norm(NamedTuple):
    """A norm's name among a layer's weights, and how many channels it has."""

    name: str
    size: int


class Parameter(NamedTuple):
    """The name and the shape of a weight that is neither a projection's nor a norm's."""

    name: str
    shape: tuple[int, ...]


class Traced(NamedTuple):
    """A tensor of the forward pass, and how the loss moves with it."""

    value: Floats
    gradient: Floats


# From the gradient at the input of a block's `writer`, this gives the block's tensors by their names within a layer.
# The result of each of its `readers` is among them.
Backward = Callable[[Floats], dict[str, Traced]]


class Neurons(NamedTuple):
    """The tensor that a block's writer reads, and the earliest place where multiplying by a number scales it."""

    name: str
    # That place is an operand of a node, which goes by the name of its result.
    scaled_in: str
    operand: int
    # This is the tensor or the projection that gives the operand.
    factor: str


class ScoreNames(NamedTuple):
    """The names of the attention scores, before and after the mask is added."""

    unmasked: str
    masked: str


class Unnormed(NamedTuple):
    """How a block that reads the stream with no norm follows a token that has been scaled down."""

    # These tensors are in proportion to the stream, so they carry the token's gain.
    proportional: tuple[str, ...]
    # This node is not. Its operand is divided by the gain, and its result, the second operand of `sum`, multiplied.
    bend: str
    sum: str


@dataclass
class LentCache:
    """A layer's keys and values, and the gradients that the layers which borrow them have added up."""

    keys: Floats
    values: Floats
    at_keys: Floats
    at_values: Floats


class SideInputs(NamedTuple):
    """What a layer reads of one sequence beside the stream."""

    # These are the rows of the RoPE's cosines and sines, and the additive mask.
    rope: tuple[Floats, Floats] | None
    mask: Floats
    # The sequence's layers share this. Each that lends its cache puts it here, under its index.
    lent_caches: dict[int, LentCache]
    # These are the tokens' rows of the layer's own table.
    token_rows: Floats | None = None


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """A new block needs the four abstract methods, and a function of its `name` in `reference_blocks.py`. The other
    methods' defaults suit a block that has only projections and no state."""

    # This is also the name of the block's input norm among a layer's weights.
    name: ClassVar[str]
    # The readers are the projections that read the normalized stream. The writer's result is added to the stream.
    readers: ClassVar[tuple[str, ...]]
    writer: ClassVar[str]
    # If a block names its neurons, a loud token is scaled down there, before they are rounded.
    neurons: ClassVar[Neurons | None] = None
    # A block that names its scores is given the layer's mask and RoPE.
    scores: ClassVar[ScoreNames | None] = None
    # A block with no input norm must give this, and have a norm after its writer.
    unnormed: ClassVar[Unnormed | None] = None
    # A checkpoint may hold these modules too, which nothing reads.
    unused_modules: ClassVar[tuple[str, ...]] = ()

    # These are the names in a checkpoint of the input norm, and of any norm after the writer.
    norm_module: str | None
    post_norm_module: str | None = None
    # If this is not 0, the host has a table for the layer, with a row of this size for each token of the vocabulary.
    token_row_size: int = 0

    @property
    def post(self) -> str:
        """The name of the norm after the writer, and of the matrix that its scale becomes in a rotated basis."""
        return f"{self.name}_post"

    @property
    def attends(self) -> bool:
        return self.scores is not None

    # Its weights and its states.

    def configured(self, config_json: Mapping[str, Any]) -> "Block | None":
        """The block as one layer's settings ask for it, or None if they leave it out. Its family lists any that are the
        block's own. It may raise pydantic's ValidationError."""
        return self

    @abstractmethod
    def modules(self) -> dict[str, tuple[str, ...]]:
        """Each linear module of a checkpoint's layer, and the projections that lie one below the other in it."""

    @abstractmethod
    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each projection."""

    def norms(self, settings: LayerSettings) -> dict[str, Norm]:
        """Each norm, by its module in a checkpoint's layer."""
        norms = {}
        if self.norm_module:
            norms[self.norm_module] = Norm(self.name, settings.hidden_size)
        if self.post_norm_module:
            norms[self.post_norm_module] = Norm(self.post, settings.hidden_size)
        return norms

    def parameters(self, settings: LayerSettings) -> dict[str, Parameter]:
        """Each other weight, by its tensor in a checkpoint's layer."""
        return {}

    def unpack(self, layer: Layer, settings: LayerSettings) -> None:  # noqa: B027
        """Put the weights in order, where a checkpoint does not simply hold its projections one below the other."""

    def states(self, settings: LayerSettings, storage: StateStorage) -> tuple[StateSpec, ...]:
        """What the block carries from one step to the next."""
        return ()

    # What it computes.

    def fold(self, layer: Layer, settings: LayerSettings) -> None:  # noqa: B027
        """Turn the checkpoint's weights into those that `graph` and `forward` read, on any back end."""

    @abstractmethod
    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        """Add the block's nodes, and return the writer's result."""

    @abstractmethod
    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        """Compute the input of the `writer` in NumPy, for a sequence that starts a context, as the graph does. Return
        it with the backward pass."""

    # How it is conditioned. Each method changes the weights, so that the model computes the same logits from values
    # that are easier to round.

    def fold_query_scale(self, layer: Layer, settings: LayerSettings) -> None:  # noqa: B027
        """Put the layer's `query_scale` into the weights. A back end calls this unless its RoPE tables carry that."""

    def rotate(self, layer: Layer, rotation: Rotation) -> None:
        """Read and write the stream in a rotated basis. The norm's scale moves into the readers, as only an RMS norm
        with no scale is the same in every basis."""
        scale = layer.norms.pop(self.name, np.ones(1, np.float32))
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

    def equalize(self, layer: Layer, settings: LayerSettings) -> None:  # noqa: B027
        """Even out the channels within the block, as far as the weights alone show how."""

    def state_peaks(self, layer: Layer, settings: LayerSettings, stream: Floats) -> Floats:
        """Measure what `balance_states` needs on the calibration text's stream, [tokens, hidden]. The layer has been
        rotated, so its input norm has no scale."""
        return np.empty(0, np.float32)

    def balance_states(self, layer: Layer, settings: LayerSettings, peaks: Floats) -> None:  # noqa: B027
        """Even out the channels of the states, by their `state_peaks`, which may have been flattened."""

    # How it is rounded.

    def encodings(self, settings: LayerSettings, ranges: Mapping[str, Range], rope_gain: float) -> dict[str, Encoding]:
        """The encodings that do not simply follow a tensor's calibrated range, by the tensor's name in a graph.

        A full cache needs one. Any other state gets 16 bits by itself. `ranges` are as calibration saw them, with no
        headroom, and `rope_gain` is the most by which the layer's RoPE enlarges a channel.
        """
        return {}
