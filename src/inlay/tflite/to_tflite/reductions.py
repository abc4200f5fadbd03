"""Write reductions, global pools and ArgMax."""

import math

import onnx_ir as ir

from inlay.graph.layout import Order
from inlay.graph.values import attribute, axis_of, reduced_axes
from inlay.tflite.objects import Tensor
from inlay.tflite.to_tflite.common import first_operand
from inlay.tflite.vocabulary import REDUCTIONS
from inlay.tflite.writer import Writer

# This is the schema's number for the type int32.
_INT32 = 2


def reduction(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)
    value = node.outputs[0]
    code, axes = _code_and_axes(node, len(order))
    keeps_axes = bool(attribute(node, "keepdims", 1))
    if keeps_axes:
        result_order = order
    else:
        result_order = _order_without(order, axes)
    # The graph's axes lie at these positions in the file's tensor.
    positions = sorted(order.index(axis) for axis in axes)

    if code == "ARG_MAX":
        keeps_axes = False  # It has no such option, and each reader reshapes the result as it needs.
        if len(order) == 4 and positions == [3]:  # Vela fails on a batch.
            batch, height, width, channels = x.shape
            x = writer.reshaped(x, [1, batch * height, width, channels])
    if not keeps_axes and set(order) <= set(axes):  # The result would have no axes.
        x = writer.reshaped(x, [1, math.prod(x.shape)])
        positions = [1]

    shape = _reduced_shape(x, positions, keeps_axes=keeps_axes)
    if code == "ARG_MAX":
        inputs = [x, writer.integers(positions[0])]
        x = writer.op(code, inputs, writer.tensor(shape, None), "ArgMax", outputType=_INT32)
    elif positions:
        if code in ("MEAN", "SUM"):
            encoding = writer.encoding(value)
        else:
            encoding = x.encoding
        inputs = [x, writer.integers(positions)]
        x = writer.op(code, inputs, writer.tensor(shape, encoding), "Reducer", keepDims=keeps_axes)
    writer.define(value, x, result_order)


def _code_and_axes(node: ir.Node, rank: int) -> tuple[str, list[int]]:
    """TFLite's operator for the node, and the axes of the graph's tensor that it reduces."""
    if node.op_type in REDUCTIONS:
        return REDUCTIONS[node.op_type], reduced_axes(node) or []
    if node.op_type == "ArgMax":
        return "ARG_MAX", [axis_of(node, 0)]
    spatial_axes = list(range(2, rank))
    if node.op_type == "GlobalAveragePool":
        return "MEAN", spatial_axes
    return "REDUCE_MAX", spatial_axes


def _order_without(order: Order, axes: list[int]) -> Order:
    """The order of the axes that remain, which are numbered anew."""
    remaining = [axis for axis in order if axis not in axes]
    ascending = sorted(remaining)
    return tuple(ascending.index(axis) for axis in remaining)


def _reduced_shape(x: Tensor, positions: list[int], *, keeps_axes: bool) -> list[int]:
    shape = []
    for position, size in enumerate(x.shape):
        if position not in positions:
            shape.append(size)
        elif keeps_axes:
            shape.append(1)
    return shape
