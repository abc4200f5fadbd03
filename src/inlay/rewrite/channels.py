"""Give a tensor extra channels that nothing reads. A 1x1 convolution, marked as such, drops them again."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.operators import UNARY, data_inputs, is_depthwise, pad_amounts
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

PLACES = "places"  # in that convolution's meta: where the real channels lie
CHANNEL_MULTIPLE = "channel_multiple"  # in a graph's meta
# These treat each channel by itself, and give a finite value for a channel of zeros.
_BY_CHANNEL = (UNARY - {"Cast", "Log", "Reciprocal"}) | {
    *("Add", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Max", "MaxPool", "Min", "Mul", "PRelu", "Sub")
}
_FURTHEST = 48


def channel_multiple(graph: ir.Graph) -> int:
    return int(graph.meta.get(CHANNEL_MULTIPLE, 1))


def narrowed_from(value: ir.Value | None) -> tuple[ir.Value, Array] | None:
    """The wide tensor, and the places of the real channels in it."""
    maker = made_by(value, "Conv")
    return (operand(maker), maker.meta[PLACES]) if maker and PLACES in maker.meta else None


def scattered(array: Floats, axis: int, places: Array, width: int) -> Floats:
    wide = np.zeros((*array.shape[:axis], width, *array.shape[axis + 1 :]), np.float32)
    np.moveaxis(wide, axis, 0)[places] = np.moveaxis(array, axis, 0)
    return wide


def narrow(wide: ir.Value, places: Array, edit: Editor) -> ir.Value:
    result = edit.op("Conv", wide, np.eye(dims(wide)[1], dtype=np.float32)[places, :, None, None])
    if maker := result.producer():
        maker.meta[PLACES] = places
    return result


def works_by_channel(node: ir.Node) -> bool:
    result = node.outputs[0]
    if len(results(node)) != 1 or not is_float(result) or rank(result) != 4:
        return False
    varying = [value for _, value in data_inputs(node) if value.const_value is None]
    constants = [value for _, value in data_inputs(node) if value.const_value is not None]
    if any(rank(v) != 4 or dims(v)[1] != dims(result)[1] for v in varying) or any(
        free_weight(v) is None for v in constants
    ):
        return False
    match node.op_type:
        case "Conv":
            return is_depthwise(node) and len(varying) == 1
        case "ReduceMean":
            return reduced_axes(node) == [2, 3]
        case "Pad":
            return not any((pad_amounts(node) or [(1, 1)] * 2)[1]) and optional(node, 3) is None
        case "Concat":
            return axis_of(node, 0) != 1
        case "Resize":
            return "axes" not in node.attributes
    return node.op_type in _BY_CHANNEL


def widen(node: ir.Node, edit: Editor, places: Array, width: int, depth: int = 0) -> ir.Value | None:
    """The node's result, computed with `width` channels and narrowed."""
    inputs: list[ir.Value | Array | None] = list(node.inputs)
    options = attributes(node)
    is_layer = _is_full_layer(node)
    if not is_layer and not works_by_channel(node):
        return None
    for index, value in data_inputs(node):
        if (array := constant(value)) is None:
            inputs[index] = operand(node, index) if is_layer else wide_operand(node, index, edit, places, width, depth)
        elif node.op_type.startswith("Conv"):
            inputs[index] = scattered(array, int(node.op_type == "ConvTranspose" and index == 1), places, width)
        elif array.ndim >= 3 and array.shape[-3] == len(places):
            inputs[index] = scattered(array, array.ndim - 3, places, width)
    if node.op_type == "Conv" and not is_layer:
        options["group"] = width
    if node.op_type == "Resize" and len(inputs) > 3 and inputs[3] is not None:
        inputs[3] = np.array([dims(node.outputs[0])[0], width, *dims(node.outputs[0])[2:]])
    return narrow(edit.op(node.op_type, *inputs, **options), places, edit)


def wide_operand(node: ir.Node, index: int, edit: Editor, places: Array, width: int, depth: int = 0) -> ir.Value:
    """The layers before it make the extra channels if they can. If not, a 1x1 convolution does."""

    def already_wide() -> ir.Value | None:
        wide, lying = narrowed_from(node.inputs[index]) or (None, places)
        return wide if wide and dims(wide)[1] == width and np.array_equal(lying, places) else None

    value = operand(node, index)
    if width == len(places):
        return value
    if not already_wide() and (maker := value.producer()) and depth < _FURTHEST and not value.meta.get(KEPT):
        apply(lambda maker, edit: widen(maker, edit, places, width, depth + 1), maker)
    return already_wide() or edit.op("Conv", node.inputs[index], np.eye(width, dtype=np.float32)[:, places, None, None])


def _is_full_layer(node: ir.Node) -> bool:
    is_plain = node.op_type in ("Conv", "ConvTranspose") and attribute(node, "group", 1) == 1
    return is_plain and rank(operand(node)) == 4 and all(free_weight(value) is not None for value in operands(node)[1:])
