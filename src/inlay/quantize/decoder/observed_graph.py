"""Run the float graph of one layer, or of the head, on a sequence that starts a context, and watch its ranges."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.ranges import Range
from inlay.graph.values import name_of, operand
from inlay.models import interface
from inlay.models.layer_spec import LayerSpec
from inlay.models.states import StateSpec
from inlay.quantize.calibrate import RangeObserver
from inlay.quantize.decoder.names import whole_of


class ObservedGraph:
    def __init__(
        self,
        model: ir.Model,
        weights: Mapping[str, Floats],
        threads: int,
        *,
        keep_inputs: bool = False,
        watched: Sequence[str] = (),
    ) -> None:
        """Take over the `model`. It gives the `watched` tensors too, and with `keep_inputs` the matrices' inputs."""
        self.nodes = list(model.graph)
        # These are the tensors that each matrix reads and makes.
        self.products: dict[str, tuple[str, str]] = {}
        self.kept_inputs: list[str] = []
        made = {}
        for node in self.nodes:
            for value in node.outputs:
                made[name_of(value)] = value
            if node.op_type == "MatMul" and name_of(operand(node, 1)).endswith(".weight"):
                read = name_of(operand(node))
                self.products[name_of(operand(node, 1))] = (read, name_of(node.outputs[0]))
                if keep_inputs and read not in self.kept_inputs:
                    self.kept_inputs.append(read)
        for name in (*self.kept_inputs, *watched):
            value = made[name]
            if not value.is_graph_output():
                value.dtype = ir.DataType.FLOAT
                model.graph.outputs.append(value)
        self.observer = RangeObserver(model, weights, threads=threads)


def run_in_steps(
    graph: ObservedGraph, spec: LayerSpec, stream: Floats, step_length: int, wanted: Sequence[str]
) -> dict[str, Floats]:
    """Take a sequence through a graph of `step_length` tokens, carrying the layer's windows and recurrent states from
    step to step. Returns the `wanted` tensors, which must have a row for each token."""
    states = spec.states()
    held = {state.input: np.zeros(state.input_shape(0), np.float32) for state in states}
    pieces: dict[str, list[Floats]] = {name: [] for name in wanted}
    for start in range(0, len(stream), step_length):
        rows = stream[start : start + step_length]
        count = len(rows)
        # The padding repeats the last token, so that it brings no strange values into the ranges.
        padded = np.pad(rows, ((0, step_length - count), (0, 0)), mode="edge")
        is_real = np.arange(step_length) < count
        feeds: dict[str, Array] = {
            interface.stream(spec.index): padded[None],
            interface.REAL_TOKENS: is_real.astype(np.float32).reshape(1, -1, 1),
            interface.LAST: np.array([count - 1], np.int32),
        }
        results = graph.observer.run(feeds | held)
        for state in states:
            held[state.input] = _after_a_step(state, held[state.input], results[state.output])
        for name in wanted:
            pieces[name].append(results[name][:, :count])
    return {name: np.concatenate(pieces[name], axis=1) for name in wanted}


def _after_a_step(state: StateSpec, before: Array, output: Array) -> Array:
    """Only a sequence's last step is padded, so a window can take in all of the rows."""
    if state.kind == "recurrent":
        return output
    axis = state.token_axis
    joined = np.concatenate([before, output], axis=axis)
    return joined.take(range(output.shape[axis], joined.shape[axis]), axis=axis)


def merge_forms(graphs: Sequence[ObservedGraph]) -> tuple[list[ir.Node], dict[str, Range]]:
    """The nodes and the ranges of one layer's graphs for steps of different lengths. The graphs cannot be run again.

    How many pieces a tensor has may depend on that length. So a piece takes its whole's name, and adds to its range.
    """
    nodes = []
    ranges: dict[str, Range] = {}
    for graph in graphs:
        for name, seen in graph.observer.ranges.items():
            whole = whole_of(name)
            ranges[whole] = seen.union(ranges.get(whole, seen))
        for node in graph.nodes:
            for value in node.outputs:
                value.name = whole_of(name_of(value))
            nodes.append(node)
    return nodes, ranges
