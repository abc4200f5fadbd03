"""What a model that came quantized says about its other tensors."""

from collections.abc import Mapping

import onnx_ir as ir

from inlay.graph.encodings import Encoding
from inlay.graph.operators import MOVES_DATA, clamp_limits, data_tensors
from inlay.graph.values import is_float, is_private, name_of, operand, results
from inlay.results import Precision


def implied_encodings(graph: ir.Graph, given: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """The given ones, carried down through nodes that only move data, and up through those and clamps."""
    known = dict(given)
    for node in reversed(graph):
        passes = node.op_type in ("Reshape", "Transpose", "Identity") or clamp_limits(node)
        if passes and node.outputs[0].name in known and is_private(operand(node)):
            known.setdefault(name_of(operand(node)), known[name_of(node.outputs[0])])
    for node in graph:
        if (node.op_type in MOVES_DATA or clamp_limits(node)) and operand(node).name in known:
            for value in results(node):
                if is_float(value):
                    known.setdefault(name_of(value), known[name_of(operand(node))])
    return known


def unencoded(node: ir.Node, known: Mapping[str, object]) -> list[ir.Value]:
    """The node's float activations that have no encoding yet."""
    values = []
    for value in data_tensors(node):
        is_activation = is_float(value) and value.const_value is None
        if is_activation and value.name not in known:
            values.append(value)
    return values


def settled_precision(node: ir.Node, known: Mapping[str, Encoding]) -> Precision | None:
    """The precision of a node whose tensors all have their encodings, or None for any other."""
    widths = [known[name_of(value)].bits for value in data_tensors(node) if value.name in known]
    if not widths or unencoded(node, known):
        return None
    if widths[-1] == 16:
        return "w8a16"
    return "w8a8"
