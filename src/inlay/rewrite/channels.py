"""Give a tensor extra channels that nothing reads. A 1x1 convolution, marked as such, drops them again."""

import functools

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.operators import UNARY, computed_inputs, data_inputs, is_depthwise, pad_amounts
from inlay.graph.values import (
    KEPT,
    attribute,
    attributes,
    axis_of,
    constant,
    dims,
    is_float,
    made_by,
    operand,
    operands,
    optional,
    rank,
    reduced_axes,
    results,
)
from inlay.rewrite.editor import Editor, apply
from inlay.rewrite.patterns import free_weight

# The convolution that drops the extra channels has the places of the real ones under this key of its `meta`.
PLACES = "places"
# A graph has the multiple to which channels are padded under this key of its `meta`.
CHANNEL_MULTIPLE = "channel_multiple"
# These treat each channel by itself, and give a finite value for a channel of zeros.
_BY_CHANNEL = (UNARY - {"Cast", "Log", "Reciprocal"}) | {
    *("Add", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Max", "MaxPool", "Min", "Mul", "PRelu", "Sub")
}
_MOST_NODES_UPSTREAM = 48


def channel_multiple(graph: ir.Graph) -> int:
    return int(graph.meta.get(CHANNEL_MULTIPLE, 1))


def narrowed_from(value: ir.Value | None) -> tuple[ir.Value, Array] | None:
    """The wide tensor from which this one was narrowed, and the places of the real channels in it."""
    producer = made_by(value, "Conv")
    if producer is None or PLACES not in producer.meta:
        return None
    return operand(producer), producer.meta[PLACES]


def scattered(array: Floats, axis: int, places: Array, width: int) -> Floats:
    """The array with `width` elements along the axis: its own at `places`, and zeros between them."""
    wide = np.zeros((*array.shape[:axis], width, *array.shape[axis + 1 :]), np.float32)
    np.moveaxis(wide, axis, 0)[places] = np.moveaxis(array, axis, 0)
    return wide


def narrow(wide: ir.Value, places: Array, edit: Editor) -> ir.Value:
    """Keep only the channels at `places`."""
    identity = np.eye(dims(wide)[1], dtype=np.float32)
    result = edit.op("Conv", wide, identity[places, :, None, None])
    producer = result.producer()
    if producer is not None:
        producer.meta[PLACES] = places
    return result


def works_by_channel(node: ir.Node) -> bool:
    """Whether each channel of the node's result depends only on the same channel of its inputs."""
    result = node.outputs[0]
    if len(results(node)) != 1 or not is_float(result) or rank(result) != 4:
        return False
    for _, value in data_inputs(node):
        if value.const_value is not None:
            if free_weight(value) is None:
                return False
        elif rank(value) != 4 or dims(value)[1] != dims(result)[1]:
            return False

    match node.op_type:
        case "Conv":
            return is_depthwise(node) and len(computed_inputs(node)) == 1
        case "ReduceMean":
            return reduced_axes(node) == [2, 3]
        case "Pad":
            amounts = pad_amounts(node)
            return amounts is not None and amounts[1] == (0, 0) and optional(node, 3) is None
        case "Concat":
            return axis_of(node, 0) != 1
        case "Resize":
            return "axes" not in node.attributes
    return node.op_type in _BY_CHANNEL


def widen(node: ir.Node, edit: Editor, places: Array, width: int, depth: int = 0) -> ir.Value | None:
    """The node's result, computed with `width` channels and narrowed."""
    is_layer = _is_full_layer(node)
    if not is_layer and not works_by_channel(node):
        return None

    inputs: list[ir.Value | Array | None] = list(node.inputs)
    for index, value in data_inputs(node):
        array = constant(value)
        if array is not None:
            axis = _channel_axis_of_constant(node, index, array, len(places))
            if axis is not None:
                inputs[index] = scattered(array, axis, places, width)
        elif is_layer:
            inputs[index] = operand(node, index)
        else:
            inputs[index] = wide_operand(node, index, edit, places, width, depth)

    options = attributes(node)
    if node.op_type == "Conv" and not is_layer:
        options["group"] = width
    if node.op_type == "Resize" and optional(node, 3) is not None:
        sizes = list(dims(node.outputs[0]))
        sizes[1] = width
        inputs[3] = np.array(sizes)
    wide = edit.op(node.op_type, *inputs, **options)
    return narrow(wide, places, edit)


def wide_operand(node: ir.Node, index: int, edit: Editor, places: Array, width: int, depth: int = 0) -> ir.Value:
    """An operand with `width` channels. The layers before it make them if they can. If not, a 1x1 convolution does."""
    value = operand(node, index)
    if width == len(places):
        return value

    wide = _wide_source(value, places, width)
    producer = value.producer()
    if wide is None and producer is not None and depth < _MOST_NODES_UPSTREAM and not value.meta.get(KEPT):
        apply(functools.partial(widen, places=places, width=width, depth=depth + 1), producer)
        # If the producer was widened, the node has a new operand.
        value = operand(node, index)
        wide = _wide_source(value, places, width)
    if wide is not None:
        return wide

    identity = np.eye(width, dtype=np.float32)
    return edit.op("Conv", value, identity[:, places, None, None])


def _wide_source(value: ir.Value, places: Array, width: int) -> ir.Value | None:
    """The tensor from which this one was narrowed, if it has this width and its real channels at these places."""
    found = narrowed_from(value)
    if found is None:
        return None
    wide, its_places = found
    if dims(wide)[1] != width or not np.array_equal(its_places, places):
        return None
    return wide


def _channel_axis_of_constant(node: ir.Node, index: int, array: Array, channels: int) -> int | None:
    """The axis of a constant input that runs over the result's channels. None if it is broadcast over them."""
    if node.op_type == "ConvTranspose" and index == 1:
        return 1
    if node.op_type in ("Conv", "ConvTranspose"):
        return 0
    if array.ndim >= 3 and array.shape[-3] == channels:
        return array.ndim - 3
    return None


def _is_full_layer(node: ir.Node) -> bool:
    """Whether the node is an ungrouped 2-D convolution whose weights may be changed."""
    if node.op_type not in ("Conv", "ConvTranspose") or attribute(node, "group", 1) != 1:
        return False
    return rank(operand(node)) == 4 and all(free_weight(value) is not None for value in operands(node)[1:])
