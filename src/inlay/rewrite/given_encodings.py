"""Take a QDQ model's QuantizeLinear and DequantizeLinear pairs out, so that rules and rewrites see plain operators."""

import onnx_ir as ir

from inlay.graph.quantized import Parameters, tensor_parameters
from inlay.graph.values import GIVEN_ZERO_POINT, KEPT, name_of, operand
from inlay.rewrite.editor import Editor


def lift_encodings(graph: ir.Graph) -> dict[str, Parameters]:
    """The scale and zero point that each tensor had, by its name. The quantizer puts them back."""
    given: dict[str, Parameters] = {}
    for node in list(graph):
        if node.op_type != "QuantizeLinear" or (parameters := tensor_parameters(node)) is None:
            continue
        source = operand(node)
        # The encoding is the source's own, unless some reader takes that as it is.
        is_own = all(
            each.op_type == node.op_type and tensor_parameters(each) == parameters for each in source.consumers()
        )
        is_own = is_own and not source.is_graph_output() and given.get(name_of(source), parameters) == parameters
        if is_own:
            given[name_of(source)] = parameters
            source.meta[KEPT] = True
        for reader in list(node.outputs[0].consumers()):
            if reader.op_type == "DequantizeLinear" and tensor_parameters(reader) == parameters:
                restored = reader.outputs[0]
                if not is_own or restored.is_graph_output() or restored.meta.get(KEPT):
                    given[name_of(restored)] = parameters
                    restored.meta[KEPT] = True
                Editor(reader).finish(source)
    for node in graph:
        if node.op_type == "DequantizeLinear" and (parameters := tensor_parameters(node)) is not None:
            given[name_of(node.outputs[0])] = parameters
            node.outputs[0].meta[KEPT] = True
    for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
        if value.name in given:
            zero_point = given[value.name][1]
            value.meta[GIVEN_ZERO_POINT] = int(zero_point) - 128 * (zero_point.dtype.kind == "u")
    return given
