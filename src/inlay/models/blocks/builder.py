"""What a block writes its nodes with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from inlay.graph.builder import GraphBuilder, Shape
from inlay.models import interface
from inlay.models.layer import matrix_name
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec


class SharingBuilder(GraphBuilder):
    """Layers share some inputs, and what is made of those alone. A tensor that is asked for again is made once."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._values: dict[str, ir.Value] = {}

    def input(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        """The tensor of this name if the graph has one, and else a new input."""
        if name not in self._values:
            self._values[name] = super().input(name, shape, dtype)
        return self._values[name]

    def multi_op(self, op_type: str, names: Sequence[str], *inputs: ir.Value, **attributes: Any) -> Sequence[ir.Value]:
        if names[0] not in self._values:
            self._values.update(zip(names, super().multi_op(op_type, names, *inputs, **attributes), strict=True))
        node = self._values[names[0]].producer()
        if node is None or (node.op_type, tuple(node.inputs)) != (op_type, inputs):
            raise ValueError(f'two different tensors are named "{names[0]}"')
        return node.outputs


class RopeRows:
    """A step's rows of one RoPE's tables, which all the layers of a graph that use that RoPE share."""

    def __init__(self, graph: SharingBuilder, number: int, shape: Shape) -> None:
        self._graph = graph
        self._cos = graph.input(interface.numbered(interface.COS, number), shape)
        self._sin = graph.input(interface.numbered(interface.SIN, number), shape)

    def for_heads(self, count: int) -> tuple[ir.Value, ir.Value]:
        """The cosines and the sines, repeated for so many heads that lie side by side in the last axis."""
        return self._repeated(self._cos, count), self._repeated(self._sin, count)

    def _repeated(self, rows: ir.Value, count: int) -> ir.Value:
        if count == 1:
            return rows
        copies = [rows] * count
        return self._graph.op("Concat", f"{rows.name}#{count}", *copies, axis=3)


@dataclass(frozen=True, kw_only=True)
class BlockBuilder:
    """One layer's view of a graph. Its methods take names within the layer, and those of `graph` take whole names.

    Every tensor needs an encoding, and gets it by its name from calibration. A tensor named "a#b" takes that of "a".
    """

    graph: SharingBuilder
    settings: LayerSettings
    # This is how many tokens a step takes. It is a name only while a layer with no state but caches is calibrated.
    tokens: int | str
    context_length: int
    # A layer that borrows a cache is given the lender's.
    states: Sequence[StateSpec]
    projection_shapes: Mapping[str, tuple[int, int]]
    rope: RopeRows | None
    # The mask is added to the scores. Only a layer that attends has one. `DecoderBuilder` says what its rows are.
    mask: ir.Value | None

    @property
    def fixed_tokens(self) -> int:
        """The `tokens` of a layer that has a window or a recurrent state."""
        assert isinstance(self.tokens, int)
        return self.tokens

    def op(self, op_type: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.graph.op(op_type, self.settings.tensor(name), *inputs, **attributes)

    def reshape(self, name: str, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", name, value, self.graph.ints(*shape))

    def project(self, projection: str, rows: ir.Value) -> ir.Value:
        outputs, inputs = self.projection_shapes[projection]
        matrix = self.graph.weight(matrix_name(self.settings.index, projection), [inputs, outputs])
        product = self.op("MatMul", projection, rows, matrix)
        if projection not in self.settings.biased:
            return product
        bias = self.graph.weight(self.settings.tensor(f"{projection}.bias"), [outputs])
        return self.op("Add", f"{projection}.biased", product, bias)

    def parameter(self, name: str, shape: Shape) -> ir.Value:
        """One of the layer's `parameters`, as the block's `fold` has left them."""
        return self.graph.weight(self.settings.tensor(f"{name}.parameter"), shape)

    def norm(self, name: str, rows: ir.Value, size: int, epsilon: float | None = None) -> ir.Value:
        """Apply the layer's RMS norm of this name along the last axis. The result is "NAME.normed"."""
        scale = self.graph.weight(self.settings.tensor(f"{name}.norm"), [size])
        if epsilon is None:
            epsilon = self.settings.norm_epsilon
        return self.op("RMSNormalization", f"{name}.normed", rows, scale, axis=-1, epsilon=epsilon)

    def state_input(self, state: StateSpec) -> ir.Value:
        """Add the input that holds the state as it is before the step."""
        return self.graph.input(state.input, state.input_shape(self.context_length))

    def state_output(self, state: StateSpec, new: ir.Value) -> ir.Value:
        """Add the state's output. If `new` has another name, an Identity is where it takes the state's encoding.

        A recurrent state must be as the last real token left it, whatever the padding after that holds.
        """
        if new.name != state.output:
            new = self.graph.op("Identity", state.output, new)
        self.graph.output(new, self._output_shape(state))
        return new

    def lent_rows(self, cache: StateSpec) -> ir.Value:
        """The rows that an earlier layer has made for its cache in this step, whether in this graph or another."""
        return self.graph.input(cache.output, self._output_shape(cache))

    def token_rows(self, size: int) -> ir.Value:
        """[1, tokens, size], from the layer's table on the host."""
        return self.graph.input(interface.token_rows(self.settings.index), [1, self.tokens, size])

    def _output_shape(self, state: StateSpec) -> Shape:
        shape: list[int | str] = list(state.input_shape(self.context_length))
        if state.kind != "recurrent":
            shape[state.token_axis] = self.tokens
        return shape

    def real_tokens(self) -> ir.Value:
        """[1, tokens, 1], with 1 for each real token and 0 for the padding after them. It is for a recurrent state."""
        return self.graph.input(interface.REAL_TOKENS, [1, self.tokens, 1])

    def apply_rope(self, name: str, heads: ir.Value, count: int = 1) -> ir.Value:
        """Rotate `count` heads that lie side by side in the last axis, as x * cos + swap_halves(x) * sin.

        Two full-width products cost an NPU fewer cycles than four of half the width.
        """
        if self.rope is None:
            return self.reshape(f"{name}.rope", heads, 0, 0, 0, 0)
        swapped = self._swap_halves(f"{name}.swapped", heads, count)
        cos, sin = self.rope.for_heads(count)
        straight = self.op("Mul", f"{name}.times_cos", heads, cos)
        crossed = self.op("Mul", f"{name}.times_sin", swapped, sin)
        return self.op("Add", f"{name}.rope", straight, crossed)

    def _swap_halves(self, name: str, heads: ir.Value, count: int) -> ir.Value:
        """Swap the halves of each head's rotated channels. Any others stay where they are."""
        rotated = self.settings.rotated_size
        sizes_in_a_head = [rotated // 2, rotated // 2]
        if rotated < self.settings.head_size:
            sizes_in_a_head.append(self.settings.head_size - rotated)
        sizes = sizes_in_a_head * count
        names = [self.settings.tensor(f"{name}#piece{number}") for number in range(len(sizes))]
        pieces = self.graph.multi_op("Split", names, heads, self.graph.ints(*sizes), axis=3)
        swapped = []
        for start in range(0, len(pieces), len(sizes_in_a_head)):
            first, second, *still = pieces[start : start + len(sizes_in_a_head)]
            swapped += [second, first, *still]
        return self.op("Concat", name, *swapped, axis=3)
