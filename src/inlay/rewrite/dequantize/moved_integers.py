"""An operator that only moves or compares a quantized tensor's integers gets their real numbers instead."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import MOVES_DATA, is_standard
from inlay.graph.quantized import Parameters, tensor_parameters
from inlay.graph.values import attributes, made_by, operand, operands, optional
from inlay.rewrite.editor import Editor, Operand, Replacement, Rewrite

# Beside its first input, each of these operators has inputs that are integers of the same tensor.
_LIMITS = {"Clip": (1, 2), "Pad": (2,)}


def _parameters_of(integers: ir.Value) -> Parameters | None:
    quantizer = made_by(integers, "QuantizeLinear")
    if quantizer is None:
        return None
    parameters = tensor_parameters(quantizer)
    # A negative scale would turn the order of the values round.
    if parameters is None or parameters[0] <= 0:
        return None
    return parameters


def _in_real_numbers(node: ir.Node, edit: Editor) -> Replacement:
    parameters = _parameters_of(operand(node))
    if parameters is None or not is_standard(node):
        return None
    _, zero_point = parameters

    inputs: list[Operand] = list(node.inputs)
    quantized = [0]
    if node.op_type == "Concat":
        if any(_parameters_of(part) != parameters for part in operands(node)):
            return None
        quantized = list(range(len(inputs)))
    quantized += [index for index in _LIMITS.get(node.op_type, ()) if optional(node, index) is not None]
    if node.op_type == "Pad" and optional(node, 2) is None:
        # It fills with the integer 0, which need not stand for the number 0.
        inputs[2:3] = [np.zeros((), zero_point.dtype)]
        quantized.append(2)
    for index in quantized:
        inputs[index] = edit.op("DequantizeLinear", inputs[index], *parameters)

    replacement = []
    real_results = edit.multi_op(node.op_type, len(node.outputs), *inputs, **attributes(node))
    for result in real_results:
        if result.dtype == ir.DataType.FLOAT:
            result = edit.op("QuantizeLinear", result, *parameters)
        replacement.append(result)
    return replacement


REWRITES: dict[str, Rewrite] = dict.fromkeys(
    (*MOVES_DATA, *_LIMITS, "ArgMax", "ArgMin", "Concat", "Resize"), _in_real_numbers
)
