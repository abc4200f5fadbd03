"""Find the nodes whose tensors span more than one scale and zero point can hold, and which belong in floating point."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import MOVES_DATA, RESHAPES, data_inputs, data_tensors
from inlay.graph.parts import joining_nodes
from inlay.graph.ranges import Range
from inlay.graph.values import HOST_WORK, constant, is_float, made_by, name_of, operand, operands, scalar
from inlay.place.plan import Plan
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
    carriers: set[ir.Node] = set()
    for node in graph:
        only_moves = node.op_type in MOVES_DATA or node.op_type == "Concat"
        if not only_moves or node in on_cpu or not is_float(node.outputs[0]):
            continue
        parts = [value for _, value in data_inputs(node) if is_float(value)]
        if _are_unlike(parts, ranges) or _has_a_joined_part(parts, carriers):
            carriers.add(node)

    needed: list[ir.Node] = []
    for node in reversed(graph):
        if node not in carriers:
            continue
        readers = node.outputs[0].consumers()
        is_end = node.op_type in _SEPARATES or node.outputs[0].is_graph_output()
        if is_end or any(reader in needed or reader in on_cpu for reader in readers):
            needed.append(node)
    return needed


def joins_open_to_samples(plan: Plan) -> list[ir.Node]:
    """The nodes on the NPU that join an output's parts, whose sizes only samples can compare."""
    nodes = []
    for output in plan.graph.outputs:
        # The host may round an output's whole numbers after the join.
        while (last := output.producer()) and last.meta.get(HOST_WORK):
            output = operands(last)[-1]
        for node in joining_nodes(output):
            result = node.outputs[0]
            if plan.decisions[node].precisions and is_float(result) and result.name not in plan.component.encodings:
                nodes.append(node)
    return nodes


def _are_unlike(parts: Iterable[ir.Value], ranges: Mapping[str, Range]) -> bool:
    peaks = []
    for part in parts:
        peak = _peak(part, ranges)
        if peak:
            peaks.append(peak)
    return len(peaks) > 1 and max(peaks) > _UNLIKE * min(peaks)


def _has_a_joined_part(parts: Iterable[ir.Value], carriers: Collection[ir.Node]) -> bool:
    for part in parts:
        producer = part.producer()
        if producer and producer in carriers and producer.op_type not in _SEPARATES:
            return True
    return False


def roots_of_squares(graph: ir.Graph) -> list[list[ir.Node]]:
    """The nodes of each Sqrt of a sum of squares. Squaring doubles the bits that a quiet value needs."""
    groups = []
    for node in graph:
        if node.op_type != "Sqrt":
            continue
        squaring = _sum_of_squares(operand(node))
        if squaring:
            groups.append([*squaring, node])
    return groups


def largest_value(nodes: Iterable[ir.Node], ranges: Mapping[str, Range]) -> float:
    peaks = []
    for node in nodes:
        for value in data_tensors(node):
            if is_float(value):
                peaks.append(_peak(value, ranges))
    return max(peaks, default=0)


def _sum_of_squares(value: ir.Value, depth: int = 6) -> list[ir.Node]:
    """The nodes that compute the value as a sum of squares, or none if it is anything else."""
    node = made_by(value, "Pow", "Mul", "Add", "Max", "Clip", "ReduceSum", "ReduceMean", "Transpose", *RESHAPES)
    if node is None or not depth:
        return []
    if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
        return [node]
    if node.op_type == "Pow":
        if scalar(node.inputs[1]) == 2:
            return [node]
        return []

    nodes = []
    for _, term in data_inputs(node):
        if term.const_value is not None:
            continue
        term_nodes = _sum_of_squares(term, depth - 1)
        if not term_nodes:
            return []
        nodes.extend(term_nodes)
    if not nodes:
        return []
    return [*nodes, node]


def _peak(value: ir.Value, ranges: Mapping[str, Range]) -> float:
    array = constant(value)
    if array is not None:
        return float(np.abs(array).max(initial=0))
    low, high = ranges.get(name_of(value), (0, 0))
    return max(-low, high)
