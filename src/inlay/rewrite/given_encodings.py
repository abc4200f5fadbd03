"""Take a QDQ model's QuantizeLinear and DequantizeLinear pairs out, so that rules and rewrites see plain operators."""

import onnx_ir as ir

from inlay.graph.quantized import Parameters, tensor_parameters
from inlay.graph.values import GIVEN_ZERO_POINT, KEPT, name_of, node_outputs, operand
from inlay.rewrite.editor import Editor


def lift_encodings(graph: ir.Graph) -> dict[str, Parameters]:
    """The scale and zero point that each tensor had, by its name. The quantizer puts them back."""
    given: dict[str, Parameters] = {}
    for node in list(graph):
        if node.op_type == "QuantizeLinear":
            _lift_pairs(node, given)

    # A DequantizeLinear that is left reads integers that no QuantizeLinear of the same encoding made.
    for node in graph:
        if node.op_type == "DequantizeLinear":
            parameters = tensor_parameters(node)
            if parameters is not None:
                _record(node.outputs[0], parameters, given)

    for value in (*graph.inputs, *node_outputs(graph)):
        if value.name in given:
            _, zero_point = given[value.name]
            signed_zero_point = int(zero_point)
            if zero_point.dtype.kind == "u":
                signed_zero_point -= 128
            value.meta[GIVEN_ZERO_POINT] = signed_zero_point
    return given


def _lift_pairs(quantize: ir.Node, given: dict[str, Parameters]) -> None:
    """Take out the DequantizeLinear nodes that undo this node, and so the node itself if nothing else reads it."""
    parameters = tensor_parameters(quantize)
    if parameters is None:
        return
    source = operand(quantize)
    is_own = _is_own_encoding(source, parameters, given)
    if is_own:
        _record(source, parameters, given)

    for reader in list(quantize.outputs[0].consumers()):
        if reader.op_type != "DequantizeLinear" or tensor_parameters(reader) != parameters:
            continue
        restored = reader.outputs[0]
        if not is_own or restored.is_graph_output() or restored.meta.get(KEPT):
            _record(restored, parameters, given)
        Editor(reader).finish(source)


def _is_own_encoding(source: ir.Value, parameters: Parameters, given: dict[str, Parameters]) -> bool:
    """An encoding is the source's own unless some reader takes the source as it is, or in another encoding."""
    for reader in source.consumers():
        if reader.op_type != "QuantizeLinear" or tensor_parameters(reader) != parameters:
            return False
    return not source.is_graph_output() and given.get(name_of(source), parameters) == parameters


def _record(value: ir.Value, parameters: Parameters, given: dict[str, Parameters]) -> None:
    given[name_of(value)] = parameters
    value.meta[KEPT] = True
