"""Read the operators with which a model decodes its results: comparisons, choices, sorting and work on indices."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import is_float
from inlay.tflite.from_tflite.common import counted_from_the_start, operands_in_any_layout
from inlay.tflite.reader import Reader, Translated, real_type

OP_TYPES = {
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "SELECT_V2": "Where",
    "SIGN": "Sign",
}


def elementwise(reader: Reader) -> Translated:
    operands, channels_first = operands_in_any_layout(reader)
    return Translated([reader.op(OP_TYPES[reader.operator.code], *operands)], channels_first)


def not_equal(reader: Reader) -> Translated:
    operands, channels_first = operands_in_any_layout(reader)
    return Translated([reader.op("Not", reader.op("Equal", *operands))], channels_first)


def select(reader: Reader) -> Translated:
    if reader.shape(0) not in ((), reader.shape(1)):  # A vector would choose along the first axis.
        raise NotImplementedError
    return Translated([reader.op("Where", reader.operand(0), reader.operand(1), reader.operand(2))])


def floor_division(reader: Reader) -> Translated:
    """Either the quotient, rounded down, or what is left over. ONNX's Div of integers rounds towards 0."""
    (x, divisor), channels_first = operands_in_any_layout(reader)
    wants_quotient = reader.operator.code == "FLOOR_DIV"
    if is_float(x):
        result = reader.op("Floor", reader.op("Div", x, divisor))
        if not wants_quotient:
            result = reader.op("Sub", x, reader.op("Mul", result, divisor))
    else:
        result = reader.op("Mod", x, divisor)
        if wants_quotient:
            result = reader.op("Div", reader.op("Sub", x, result), divisor)
    return Translated([result], channels_first)


def gather_nd(reader: Reader) -> Translated:
    indices = reader.op("Cast", reader.operand(1), to=ir.DataType.INT64)
    return Translated([reader.op("GatherND", reader.operand(0), indices)])


def top_k(reader: Reader) -> Translated:
    values, places = reader.multi_op("TopK", 2, reader.operand(0), [reader.setting(1).item()])
    return Translated([values, reader.op("Cast", places, to=real_type(reader.operator.outputs[1]))])


def cumulative_sum(reader: Reader) -> Translated:
    options = {"exclusive": int(reader.option("exclusive")), "reverse": int(reader.option("reverse"))}
    return Translated([reader.op("CumSum", reader.operand(0), np.array(reader.setting(1).item()), **options)])


def broadcast(reader: Reader) -> Translated:
    return Translated([reader.op("Expand", reader.operand(0), reader.setting(1).tolist())])


def reverse(reader: Reader) -> Translated:
    shape = reader.shape()
    axes = [counted_from_the_start(axis, len(shape)) for axis in reader.setting(1).ravel().tolist()]
    backwards = [-1] * len(axes)
    ends = [-shape[axis] - 1 for axis in axes]
    return Translated([reader.op("Slice", reader.operand(0), backwards, ends, axes, backwards)])
