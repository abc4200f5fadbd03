"""How a runtime that works channels-last holds each tensor of a graph, so that few transposes move any data.

An order lists a tensor's axes as they lie in memory. It is either their own, or that with the channels last.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.operators import BROADCASTS, REDUCTIONS, RESHAPES, UNARY, clamp_limits, data_inputs, has_static_shapes
from inlay.graph.values import attribute, axis_of, constant, dims, is_private, made_by, operand, rank, reduced_axes

Order = tuple[int, ...]
WINDOWS = frozenset(
    {
        *("AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
        *("Resize", "SpaceToDepth"),
    }
)
_INDIFFERENT = (
    UNARY
    | BROADCASTS
    | {
        *(
            "BatchNormalization",
            "Concat",
            "DequantizeLinear",
            "Identity",
            "Pad",
            "QuantizeLinear",
            "Slice",
            "Split",
            "Tile",
        )
    }
)
_LOOK_AHEAD = 6


def plain(count: int) -> Order:
    return tuple(range(count))


def channels_last(count: int) -> Order:
    return (0, *range(2, count), 1) if count > 2 else plain(count)


def held_shape(value: ir.Value, order: Order | None = None) -> list[int]:
    return [dims(value)[axis] for axis in (order_of(value) if order is None else order)]


def moves_data(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Axes of size 1 can go anywhere for free."""
    return [axis for axis in first if shape[axis] != 1] != [axis for axis in second if shape[axis] != 1]


def order_of(value: ir.Value) -> Order:
    chain: list[ir.Node] = []
    while (node := value.producer()) and has_static_shapes(node) and (leader := _leader(node)):
        chain.append(node)
        value = leader
    if node is None:
        is_last = value.const_value is None and _feeds_windows(value, _LOOK_AHEAD)
    else:
        is_last = node.op_type in WINDOWS or (node.op_type == "Softmax" and axis_of(node, -1) == 1)
    order = (channels_last if is_last else plain)(rank(value))
    for step in reversed(chain):
        carried = carried_order(step, order)
        order = _unless_carried(step) if carried is None else carried
    return order


def carried_order(node: ir.Node, order: Order) -> Order | None:
    """The order of the node's result if it reads its data as that lies, or None if it cannot."""
    source = operand(node)
    result = node.outputs[0]
    if node.op_type == "Transpose":
        lying = [permutation(node).index(axis) for axis in order]
    elif node.op_type in REDUCTIONS and not attribute(node, "keepdims", 1):
        kept = [axis for axis in range(rank(source)) if axis not in (reduced_axes(node) or ())]
        lying = [kept.index(axis) for axis in order if axis in kept]
    elif node.op_type in RESHAPES - {"Identity"}:
        before, after = ([axis for axis, size in enumerate(dims(each)) if size != 1] for each in (source, result))
        if [dims(source)[axis] for axis in before] != [dims(result)[axis] for axis in after]:
            return None
        lying = [after[before.index(axis)] for axis in order if axis in before]
    else:
        return order
    choices = [tuple(lying)] if tuple(lying) in (plain(rank(result)), channels_last(rank(result))) else []
    choices += [_unless_carried(node), plain(rank(result)), channels_last(rank(result))]
    if node.op_type in RESHAPES and _feeds_windows(result, _LOOK_AHEAD):
        choices.insert(0, channels_last(rank(result)))
    return next((choice for choice in choices if not moves_data(dims(result), lying, choice)), None)


def read_order(node: ir.Node, value: ir.Value) -> Order:
    """The order in which the node needs one of its operands."""
    if node.op_type in WINDOWS or node.op_type in (*_INDIFFERENT, "Softmax"):
        lacking = rank(node.outputs[0]) - rank(value)  # It is broadcast from the right.
        return tuple(axis - lacking for axis in order_of(node.outputs[0]) if axis >= lacking)
    if node.op_type == "Transpose" or is_flattened_for_weights(node):
        return order_of(value)
    is_carried = _leader(node) is value and carried_order(node, order_of(value)) is not None
    return order_of(value) if is_carried else plain(rank(value))


def real_transposes(node: ir.Node) -> list[tuple[list[int], Order]]:
    """The data that must move for the node to run: each tensor's shape as it lies, and the permutation of that."""
    found = []
    for _, value in data_inputs(node):
        if value.const_value is None:
            lying = order_of(value)
            wanted = read_order(node, value)
            if node.op_type == "Transpose":
                wanted = tuple(permutation(node)[axis] for axis in order_of(node.outputs[0]))
            if moves_data(dims(value), lying, wanted):
                found.append((held_shape(value, lying), tuple(map(lying.index, wanted))))
    return found


def is_flattened_for_weights(node: ir.Node) -> bool:
    """Whether this flatten is read only by a matrix of weights, whose rows can be shuffled instead of the data."""
    result = node.outputs[0]
    if node.op_type not in RESHAPES or rank(result) != 2 or dims(result)[:1] != dims(operand(node))[:1]:
        return False
    reader = result.consumers()[0] if len(result.uses()) == 1 and not result.is_graph_output() else None
    return bool(reader and is_fully_connected(reader) and reader.inputs[0] is result)


def is_fully_connected(node: ir.Node) -> bool:
    weight = constant(node.inputs[1]) if node.op_type in ("Gemm", "MatMul") else None
    return weight is not None and weight.ndim == 2 and not attribute(node, "transA", 0)


def fused_clamp(node: ir.Node) -> ir.Node | None:
    """The Relu, Relu6 or clamp to 1 after the node that TFLite computes as part of it."""
    takes_one = node.op_type in ("Add", "Conv", "Mul", "Sub") or is_fully_connected(node)
    if not takes_one or not is_private(node.outputs[0]):
        return None
    (clamp,) = node.outputs[0].consumers()
    return clamp if clamp_limits(clamp) in ((0, math.inf), (0, 6), (-1, 1)) else None


def is_fused_clamp(node: ir.Node) -> bool:
    maker = made_by(node.inputs[0], "Add", "Conv", "Gemm", "MatMul", "Mul", "Sub") if node.inputs else None
    return maker is not None and fused_clamp(maker) is node


def _leader(node: ir.Node) -> ir.Value | None:
    """The operand whose order the node's result follows."""
    if node.op_type in _INDIFFERENT:
        whole = (v for _, v in data_inputs(node) if v.const_value is None and rank(v) == rank(node.outputs[0]))
        return max(whole, key=lambda value: math.prod(dims(value)), default=None)
    return operand(node) if node.op_type in (*RESHAPES, *REDUCTIONS, "Transpose") else None


def _unless_carried(node: ir.Node) -> Order:
    """The order of a Transpose's result: one that must move data anyway leaves it as its readers want it."""
    result = node.outputs[0]
    is_last = node.op_type == "Transpose" and _feeds_windows(result, _LOOK_AHEAD)
    return (channels_last if is_last else plain)(rank(result))


def _feeds_windows(value: ir.Value, depth: int) -> bool:
    for reader, index in value.uses() if depth else ():
        if reader.op_type in WINDOWS and not index:
            return True
        if (
            has_static_shapes(reader)
            and (reader.op_type in _INDIFFERENT or _adds_only_ones(reader))
            and _feeds_windows(reader.outputs[0], depth - 1)
        ):
            return True
    return False


def _adds_only_ones(node: ir.Node) -> bool:
    if node.op_type not in RESHAPES:
        return False
    before, after = dims(operand(node)), dims(node.outputs[0])
    return before[:2] == after[:2] and [size for size in before if size != 1] == [size for size in after if size != 1]
