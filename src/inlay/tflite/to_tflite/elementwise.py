"""Write activation functions, and arithmetic on two tensors."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.layout import Order, order_of, read_order
from inlay.graph.operators import clamp_limits
from inlay.graph.quantized import Parameters
from inlay.graph.values import attribute, dims, name_of, operand, operands, rank
from inlay.tflite.objects import Tensor
from inlay.tflite.to_tflite.common import first_operand, write_requantizing
from inlay.tflite.vocabulary import BINARY, CLAMPS, FUSED_CLAMPS, UNARY
from inlay.tflite.writer import Writer

# The kernels give probabilities, and values from -1 to 1, only in these encodings. The keys are widths in bits.
_PROBABILITIES: dict[int, Parameters] = {8: (np.float32(2**-8), np.int8(-128)), 16: (np.float32(2**-15), np.int16(0))}
_WITHIN_ONE: dict[int, Parameters] = {8: (np.float32(2**-7), np.int8(0)), 16: _PROBABILITIES[16]}


def unary(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)

    def write_in_fixed_encoding(code: str, encodings: dict[int, Parameters], kind: str = "", **options: Any) -> None:
        result = writer.tensor(x.shape, encodings[writer.bits])
        writer.op(code, [x], result, kind, **options)
        writer.define(node.outputs[0], result, order)

    match node.op_type:
        case "Gelu":
            is_approximate = attribute(node, "approximate") == "tanh"
            write_requantizing(node, writer, order, "GELU", [x], "Gelu", approximate=is_approximate)
        case "LeakyRelu":
            alpha = attribute(node, "alpha", 0.01)
            write_requantizing(node, writer, order, "LEAKY_RELU", [x], "LeakyRelu", alpha=alpha)
        case "Neg":
            zero = writer.rounded(np.zeros(1, np.float32), writer.encoding(operand(node)))
            write_requantizing(node, writer, order, "SUB", [zero, x], "Sub")
        case "Pow":  # The rules let no other power through.
            write_requantizing(node, writer, order, "RSQRT", [x])
        case "HardSwish" if writer.bits == 16:
            _hard_swish_in_16_bits(node, writer, x, order)
        case "Softmax":
            write_in_fixed_encoding("SOFTMAX", _PROBABILITIES, "Softmax", beta=1.0)
        case "Sigmoid":
            write_in_fixed_encoding("LOGISTIC", _PROBABILITIES)
        case "Tanh":
            write_in_fixed_encoding("TANH", _WITHIN_ONE)
        case _:
            write_requantizing(node, writer, order, UNARY[node.op_type], [x])


def _hard_swish_in_16_bits(node: ir.Node, writer: Writer, x: Tensor, order: Order) -> None:
    """Write x * relu6(x + 3) / 6. The runtimes have the operator only for int8, and its networks need 16 bits most."""
    scale, zero_point = writer.quantization.encodings[16][name_of(node.outputs[0])]

    def exact_constant(number: float) -> Tensor:
        return writer.rounded(np.array([number], np.float32), (np.float32(number / 2**14), zero_point))

    three = exact_constant(3)
    one_sixth = exact_constant(1 / 6)
    gate = writer.tensor(x.shape, (np.float32(6 / 32767), zero_point))
    writer.op("ADD", [x, three], gate, "Add", fusedActivationFunction=FUSED_CLAMPS[0, 6])
    gated = writer.tensor(x.shape, (6 * scale, zero_point))
    writer.op("MUL", [x, gate], gated, "Mul")
    write_requantizing(node, writer, order, "MUL", [gated, one_sixth], "Mul")


def clamp(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)
    limits = clamp_limits(node)
    assert limits is not None
    code = CLAMPS.get(limits)
    litert_lacks_it = code == "RELU_0_TO_1" and writer.bits == 16
    if code and not litert_lacks_it:
        write_requantizing(node, writer, order, code, [x])
        return

    low, high = limits
    x = _limited(writer, "MAXIMUM", x, low)
    x = _limited(writer, "MINIMUM", x, high)
    writer.define(node.outputs[0], x, order)


def _limited(writer: Writer, code: str, x: Tensor, limit: float) -> Tensor:
    if not math.isfinite(limit) or x.holds_indices:
        return x
    bound = writer.rounded(np.array([limit], np.float32), x.encoding)
    return writer.op(code, [x, bound], writer.like(x, x.shape), "MaximumMinimum")


def binary(node: ir.Node, writer: Writer) -> None:
    result = node.outputs[0]
    order = order_of(result)
    operand_encoding = None
    if node.op_type in ("Max", "Min"):
        kind = "MaximumMinimum"
        # These compare the integers themselves, so the operands need the encoding of the result.
        operand_encoding = writer.encoding(result)
    elif node.op_type == "PRelu":
        kind = ""
    else:
        kind = node.op_type

    inputs = []
    for value in operands(node):
        tensor = writer.read(value, read_order(node, value), operand_encoding)
        inputs.append(writer.reshaped(tensor, _broadcastable_shape(value, rank(result), order)))
    write_requantizing(node, writer, order, BINARY[node.op_type], inputs, kind)


def _broadcastable_shape(value: ir.Value, result_rank: int, order: Order) -> list[int]:
    """The operand's shape, such that it broadcasts against a result whose axes are in `order`."""
    aligned = [1] * (result_rank - rank(value)) + list(dims(value))
    shape = [aligned[axis] for axis in order]
    while len(shape) > max(rank(value), 1) and shape[0] == 1:
        shape.pop(0)
    return shape
