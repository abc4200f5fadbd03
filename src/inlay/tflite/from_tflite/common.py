"""Steps that several translations from TFLite share."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.values import dims
from inlay.tflite.reader import TO_LAST, Reader
from inlay.tflite.vocabulary import FUSED_CLAMPS

_FUSED_LIMITS = {number: limits for limits, number in FUSED_CLAMPS.items()}


def operand_in_any_layout(reader: Reader, index: int = 0) -> tuple[ir.Value, bool]:
    """One operand in the layout that needs no transpose, and whether that has the channels first."""
    tensor = reader.operator.inputs[index]
    channels_first = reader.has_channels_first([tensor])
    return reader.value(tensor, channels_first=channels_first), channels_first


def operands_in_any_layout(reader: Reader) -> tuple[list[ir.Value], bool]:
    """All the operands in one layout, and whether that has the channels first."""
    tensors = reader.operator.inputs
    channels_first = reader.has_channels_first(tensors)
    values = [reader.value(tensor, channels_first=channels_first) for tensor in tensors]
    return values, channels_first


def counted_from_the_start(axis: int, rank: int) -> int:
    """An axis that may be negative. Raises IndexError if a tensor of that rank has no such axis."""
    return range(rank)[axis]


def graph_axis(axis: int, rank: int, channels_first: bool) -> int:
    """Where the graph's tensor has an axis of the file's tensor."""
    if channels_first:
        return TO_LAST[axis]
    return counted_from_the_start(axis, rank)


def clamped(reader: Reader, x: ir.Value, limits: tuple[float, float]) -> ir.Value:
    low, high = limits
    if high == math.inf:
        return reader.op("Relu", x)
    return reader.op("Clip", x, float(low), float(high))


def with_fused_activation(reader: Reader, x: ir.Value) -> ir.Value:
    activation = reader.option("fusedActivationFunction")
    if not activation:
        return x
    return clamped(reader, x, _FUSED_LIMITS[activation])


def reshaped(reader: Reader, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    result = reader.op("Reshape", x, list(shape))
    if math.prod(dims(result)) != math.prod(dims(x)):
        raise ValueError("its new shape has another number of elements")
    return result
