"""Choose the width of each node's activations: 8 bits, 16 bits, or float on the CPU."""

from collections.abc import Collection

import onnx_ir as ir

from inlay.graph.layout import is_fully_connected
from inlay.graph.operators import RESHAPES
from inlay.graph.values import PASSED_THROUGH, attribute, is_passed_through, name_of, operand
from inlay.place.logarithms import LOG_RANGE
from inlay.place.plan import Plan
from inlay.quantize.given import implied_encodings, settled_precision
from inlay.quantize.wide_ranges import ONE_SCALE
from inlay.tflite.state import Variable, is_quantizable_layer, quantizable_variables
from inlay.tflite.writer import IN_FLOAT


def node_widths(plan: Plan, with_16_bits: Collection[str]) -> dict[ir.Node, int]:
    """A node of a model that came quantized keeps its width. Only the operators `with_16_bits` can have more than 8."""
    known = implied_encodings(plan.graph, plan.component.encodings)
    variables = variables_of(plan)
    widths: dict[ir.Node, int] = {}
    for node in plan.graph:
        precision = settled_precision(node, known) or plan.widths.get(name_of(node)) or plan.requests.default[-1]
        wanted_bits = 8
        if precision == "w8a16" and with_16_bits:
            wanted_bits = 16

        if is_passed_through(node):
            widths[node] = _passed_through_width(node, wanted_bits, variables)
        elif any(objection.rule in (ONE_SCALE, LOG_RANGE) for objection in plan.decisions[node].objections):
            widths[node] = IN_FLOAT
        elif inherited := _inherited_width(node, widths, known):
            widths[node] = inherited
        elif node.op_type in with_16_bits and _has_a_16_bit_form(node):
            widths[node] = wanted_bits
        else:
            widths[node] = 8
    return widths


def variables_of(plan: Plan) -> dict[str, Variable]:
    """The `quantizable_variables` of the TFLite file that the plan's graph was read from, if it was."""
    if plan.component.tflite is None:
        return {}
    return quantizable_variables(plan.component.tflite)


def _passed_through_width(node: ir.Node, wanted_bits: int, variables: Collection[str]) -> int:
    operator = node.meta[PASSED_THROUGH]
    if operator.origin in variables:
        return wanted_bits
    if is_quantizable_layer(operator):
        return 8
    return IN_FLOAT


def _inherited_width(node: ir.Node, widths: dict[ir.Node, int], known: Collection[str]) -> int | None:
    """The width of the operand of a node that only moves data, as converting it there would gain nothing."""
    if node.op_type not in (*RESHAPES, "Transpose") or node.outputs[0].name in known:
        return None
    producer = operand(node).producer()
    if producer is None:
        return None
    width = widths.get(producer)
    # The NPU can transpose, but only integers. A float that is only reshaped and handed out stays one.
    reshapes_an_output = node.op_type in RESHAPES and node.outputs[0].is_graph_output()
    if width == IN_FLOAT and not reshapes_an_output:
        return None
    return width


def _has_a_16_bit_form(node: ir.Node) -> bool:
    if node.op_type == "MatMul":
        return is_fully_connected(node)
    return attribute(node, "mode") not in ("linear", "reflect")
