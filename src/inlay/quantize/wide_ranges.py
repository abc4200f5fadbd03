"""Find the nodes whose tensors span more than one scale and zero point can hold, and which belong in floating point."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.encodings import Range
from inlay.graph.operators import MOVES_DATA, RESHAPES, data_inputs, data_tensors
from inlay.graph.values import constant, is_float, made_by, name_of, operand, scalar
from inlay.targets.rule import Rule

ONE_SCALE = Rule(
    "unlike_parts",
    "It joins quantities of unlike size, of which one scale would lose the smaller.",
    "nothing, as it only copies; or export the parts as separate outputs",
)
_UNLIKE = 8  # One scale for both would cost the smaller part three bits.
_SEPARATES = ("Slice", "Split")


def joins_of_unlike_parts(graph: ir.Graph, ranges: Mapping[str, Range], on_cpu: Collection[ir.Node]) -> list[ir.Node]:
    """The nodes that join quantities of unlike size, such as boxes and scores, and those that carry them joined, as
    far as an output, the CPU or a node that takes them apart. What is joined for a layer to read is one quantity."""
    carriers: dict[ir.Node, None] = {}
    for node in graph:
        if node.op_type in (*MOVES_DATA, "Concat") and node not in on_cpu and is_float(node.outputs[0]):
            joined = [value for _, value in data_inputs(node) if is_float(value)]
            makers = (value.producer() for value in joined)
            peaks = [peak for value in joined if (peak := _peak(value, ranges))]
            is_carried = any(maker in carriers and maker.op_type not in _SEPARATES for maker in makers if maker)
            if is_carried or (peaks and max(peaks) > _UNLIKE * min(peaks)):
                carriers[node] = None
    needed: list[ir.Node] = []
    for node in reversed(carriers):
        readers = node.outputs[0].consumers()
        is_end = node.op_type in _SEPARATES or node.outputs[0].is_graph_output()
        if is_end or any(reader in needed or reader in on_cpu for reader in readers):
            needed.append(node)
    return needed


def roots_of_squares(graph: ir.Graph) -> list[list[ir.Node]]:
    """The nodes of each Sqrt of a sum of squares. Squaring doubles the bits that a quiet value needs."""
    roots = (node for node in graph if node.op_type == "Sqrt")
    return [[*nodes, root] for root in roots if (nodes := _sum_of_squares(operand(root)))]


def largest_value(nodes: Iterable[ir.Node], ranges: Mapping[str, Range]) -> float:
    return max((_peak(value, ranges) for node in nodes for value in data_tensors(node) if is_float(value)), default=0)


def _sum_of_squares(value: ir.Value, depth: int = 6) -> list[ir.Node]:
    node = made_by(value, "Pow", "Mul", "Add", "Max", "Clip", "ReduceSum", "ReduceMean", "Transpose", *RESHAPES)
    if node is None or not depth:
        return []
    if node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1]):
        return [node] if node.op_type == "Mul" or scalar(node.inputs[1]) == 2 else []
    terms = [_sum_of_squares(each, depth - 1) for _, each in data_inputs(node) if each.const_value is None]
    return [*(each for term in terms for each in term), node] if terms and all(terms) else []


def _peak(value: ir.Value, ranges: Mapping[str, Range]) -> float:
    if (array := constant(value)) is not None:
        return float(np.abs(array).max(initial=0))
    low, high = ranges.get(name_of(value), (0, 0))
    return max(-low, high)
