"""Choose the width of each node's activations: 8 bits, 16 bits, or float on the CPU."""

from collections.abc import Collection

import onnx_ir as ir

from inlay.graph.layout import is_fully_connected
from inlay.graph.operators import RESHAPES
from inlay.graph.values import PASSED_THROUGH, attribute, is_passed_through, name_of, operand
from inlay.place.plan import Plan
from inlay.quantize.given import implied_encodings, settled_precision
from inlay.quantize.wide_ranges import ONE_SCALE
from inlay.tflite.state import is_quantizable_layer, quantizable_variables
from inlay.tflite.writer import IN_FLOAT


def node_widths(plan: Plan, with_16_bits: Collection[str]) -> dict[ir.Node, int]:
    """A node of a model that came quantized keeps its width. Only the operators `with_16_bits` can have more than 8."""
    known = implied_encodings(plan.graph, plan.component.encodings)
    variables = quantizable_variables(plan.component.tflite) if plan.component.tflite else {}
    widths: dict[ir.Node, int] = {}
    for node in plan.graph:
        wanted = settled_precision(node, known) or plan.widths.get(name_of(node)) or plan.requests.default[-1]
        bits = 16 if wanted == "w8a16" and with_16_bits else 8
        if is_passed_through(node):
            operator = node.meta[PASSED_THROUGH]
            widths[node] = bits if operator.origin in variables else 8 if is_quantizable_layer(operator) else IN_FLOAT
        elif any(each.rule is ONE_SCALE for each in plan.decisions[node].objections):
            widths[node] = IN_FLOAT
        elif (followed := _followed(node, widths, known)) is not None:
            widths[node] = followed
        else:
            widths[node] = bits if node.op_type in with_16_bits and _has_a_16_bit_form(node) else 8
    return widths


def _followed(node: ir.Node, widths: dict[ir.Node, int], known: Collection[str]) -> int | None:
    """The width of the operand of a node that only moves data, as converting it there would gain nothing."""
    if node.op_type not in (*RESHAPES, "Transpose") or node.outputs[0].name in known:
        return None
    width = widths.get(maker) if (maker := operand(node).producer()) else None
    # The NPU can transpose, but only integers. A float that is only reshaped and handed out stays one.
    return None if width == IN_FLOAT and not (node.op_type in RESHAPES and node.outputs[0].is_graph_output()) else width


def _has_a_16_bit_form(node: ir.Node) -> bool:
    if node.op_type == "MatMul":
        return is_fully_connected(node)
    return attribute(node, "mode") not in ("linear", "reflect")
