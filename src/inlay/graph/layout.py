"""How a runtime that works channels-last holds each tensor of a graph, so that few transposes move any data.

An order lists a tensor's axes as they lie in memory. It is either their own, or that with the channels last.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.operators import (
    BROADCASTS,
    REDUCTIONS,
    RESHAPES,
    UNARY,
    clamp_limits,
    computed_inputs,
    has_static_shapes,
)
from inlay.graph.values import (
    attribute,
    axis_of,
    constant,
    dims,
    is_private,
    made_by,
    operand,
    optional,
    rank,
    reduced_axes,
)

Order = tuple[int, ...]

# These operators work on images, which the runtime holds with the channels last.
WINDOWS = frozenset(
    {
        "AveragePool",
        "Conv",
        "ConvTranspose",
        "DepthToSpace",
        "GlobalAveragePool",
        "GlobalMaxPool",
        "MaxPool",
        "Resize",
        "SpaceToDepth",
    }
)
# These operators can work on their data in any order.
_ANY_ORDER = {
    *UNARY,
    *BROADCASTS,
    "BatchNormalization",
    "Concat",
    "DequantizeLinear",
    "Identity",
    "Pad",
    "QuantizeLinear",
    "Slice",
    "Split",
    "Tile",
}
# A tensor is held with the channels last if one of WINDOWS reads it within this many nodes.
_LOOK_AHEAD = 6
# TFLite computes Relu, Relu6 and the clamp to 1 as a part of the operator before them.
_FUSED_CLAMPS = ((0, math.inf), (0, 6), (-1, 1))


def plain(count: int) -> Order:
    return tuple(range(count))


def channels_last(count: int) -> Order:
    if count <= 2:
        return plain(count)
    return (0, *range(2, count), 1)


def held_shape(value: ir.Value, order: Order | None = None) -> list[int]:
    """The tensor's shape as it lies in memory, in the given order or else in its own."""
    if order is None:
        order = order_of(value)
    return [dims(value)[axis] for axis in order]


def moves_data(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether going from one order to the other moves any data. Axes of size 1 can go anywhere for free."""
    return _long_axes(shape, first) != _long_axes(shape, second)


def order_of(value: ir.Value) -> Order:
    """The order in which the runtime holds the tensor."""
    # Go up to the tensor that sets the order, and then carry its order back down.
    chain: list[ir.Node] = []
    while True:
        node = value.producer()
        if node is None or not has_static_shapes(node):
            break
        leader = _leading_operand(node)
        if leader is None:
            break
        chain.append(node)
        value = leader

    order = _order_at_source(value)
    for node in reversed(chain):
        carried = carried_order(node, order)
        if carried is None:
            order = _order_after_moving(node)
        else:
            order = carried
    return order


def carried_order(node: ir.Node, order: Order) -> Order | None:
    """The order of the node's result if it reads its data as that lies, or None if it cannot."""
    source = operand(node)
    result = node.outputs[0]

    # `in_memory` lists the result's axes as they lie if no data moves.
    if node.op_type == "Transpose":
        in_memory = [permutation(node).index(axis) for axis in order]
    elif node.op_type in REDUCTIONS and not attribute(node, "keepdims", 1):
        reduced = reduced_axes(node) or []
        kept = [axis for axis in range(rank(source)) if axis not in reduced]
        in_memory = [kept.index(axis) for axis in order if axis in kept]
    elif node.op_type in RESHAPES and node.op_type != "Identity":
        if _long_sizes(source) != _long_sizes(result):
            return None
        source_axes = _long_axes(dims(source), plain(rank(source)))
        result_axes = _long_axes(dims(result), plain(rank(result)))
        in_memory = [result_axes[source_axes.index(axis)] for axis in order if axis in source_axes]
    else:
        return order

    for choice in _preferred_orders(node, tuple(in_memory)):
        if not moves_data(dims(result), in_memory, choice):
            return choice
    return None


def read_order(node: ir.Node, value: ir.Value) -> Order:
    """The order in which the node needs one of its operands."""
    if node.op_type in WINDOWS or node.op_type in _ANY_ORDER or node.op_type == "Softmax":
        # An operand of a lower rank is broadcast, so it has only the last of the result's axes.
        result = node.outputs[0]
        missing_axes = rank(result) - rank(value)
        return tuple(axis - missing_axes for axis in order_of(result) if axis >= missing_axes)
    if node.op_type == "Transpose" or is_flattened_for_weights(node):
        return order_of(value)
    if _leading_operand(node) is value:
        order = order_of(value)
        if carried_order(node, order) is not None:
            return order
    return plain(rank(value))


def real_transposes(node: ir.Node) -> list[tuple[list[int], Order]]:
    """The data that must move for the node to run: each tensor's shape as it lies, and the permutation of that."""
    transposes = []
    for value in computed_inputs(node):
        held = order_of(value)
        if node.op_type == "Transpose":
            wanted = tuple(permutation(node)[axis] for axis in order_of(node.outputs[0]))
        else:
            wanted = read_order(node, value)
        if moves_data(dims(value), held, wanted):
            moves = tuple(held.index(axis) for axis in wanted)
            transposes.append((held_shape(value, held), moves))
    return transposes


def is_flattened_for_weights(node: ir.Node) -> bool:
    """Whether this flatten is read only by a matrix of weights, whose rows can be shuffled instead of the data."""
    result = node.outputs[0]
    if node.op_type not in RESHAPES or rank(result) != 2:
        return False
    keeps_the_batch = dims(result)[:1] == dims(operand(node))[:1]
    if not keeps_the_batch or len(result.uses()) != 1 or result.is_graph_output():
        return False
    reader = result.consumers()[0]
    return is_fully_connected(reader) and reader.inputs[0] is result


def is_fully_connected(node: ir.Node) -> bool:
    if node.op_type not in ("Gemm", "MatMul"):
        return False
    weight = constant(node.inputs[1])
    return weight is not None and weight.ndim == 2 and not attribute(node, "transA", 0)


def fused_clamp(node: ir.Node) -> ir.Node | None:
    """The Relu, Relu6 or clamp to 1 after the node that TFLite computes as part of it."""
    can_fuse = node.op_type in ("Add", "Conv", "Mul", "Sub") or is_fully_connected(node)
    if not can_fuse or not is_private(node.outputs[0]):
        return None
    reader = node.outputs[0].consumers()[0]
    if clamp_limits(reader) not in _FUSED_CLAMPS:
        return None
    return reader


def is_fused_clamp(node: ir.Node) -> bool:
    producer = made_by(optional(node, 0), "Add", "Conv", "Gemm", "MatMul", "Mul", "Sub")
    return producer is not None and fused_clamp(producer) is node


def _long_axes(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The order without the axes of size 1."""
    return [axis for axis in order if shape[axis] != 1]


def _long_sizes(value: ir.Value) -> list[int]:
    return [size for size in dims(value) if size != 1]


def _leading_operand(node: ir.Node) -> ir.Value | None:
    """The operand whose order the node's result follows."""
    if node.op_type in _ANY_ORDER:
        full_rank = [value for value in computed_inputs(node) if rank(value) == rank(node.outputs[0])]
        return max(full_rank, key=lambda value: math.prod(dims(value)), default=None)
    if node.op_type in RESHAPES or node.op_type in REDUCTIONS or node.op_type == "Transpose":
        return operand(node)
    return None


def _order_at_source(value: ir.Value) -> Order:
    """The order of a tensor that follows no other's."""
    node = value.producer()
    if node is None:
        is_image = value.const_value is None and _feeds_windows(value, _LOOK_AHEAD)
    elif node.op_type == "Softmax":
        is_image = axis_of(node, -1) == 1
    else:
        is_image = node.op_type in WINDOWS
    if is_image:
        return channels_last(rank(value))
    return plain(rank(value))


def _preferred_orders(node: ir.Node, in_memory: Order) -> list[Order]:
    """The orders that the node's result may be given, the best first."""
    result = node.outputs[0]
    allowed = [plain(rank(result)), channels_last(rank(result))]
    choices = []
    if node.op_type in RESHAPES and _feeds_windows(result, _LOOK_AHEAD):
        choices.append(channels_last(rank(result)))
    if in_memory in allowed:
        choices.append(in_memory)
    choices.append(_order_after_moving(node))
    return choices + allowed


def _order_after_moving(node: ir.Node) -> Order:
    """The order of the result of a node that must move data anyway. A Transpose leaves it as its readers want it."""
    result = node.outputs[0]
    if node.op_type == "Transpose" and _feeds_windows(result, _LOOK_AHEAD):
        return channels_last(rank(result))
    return plain(rank(result))


def _feeds_windows(value: ir.Value, depth: int) -> bool:
    if not depth:
        return False
    for reader, index in value.uses():
        if reader.op_type in WINDOWS and index == 0:
            return True
        if not has_static_shapes(reader):
            continue
        keeps_the_order = reader.op_type in _ANY_ORDER or _changes_only_axes_of_one(reader)
        if keeps_the_order and _feeds_windows(reader.outputs[0], depth - 1):
            return True
    return False


def _changes_only_axes_of_one(node: ir.Node) -> bool:
    """Whether the node is a reshape that adds or drops axes of size 1, after the batch and the channels."""
    if node.op_type not in RESHAPES:
        return False
    source = operand(node)
    result = node.outputs[0]
    return dims(source)[:2] == dims(result)[:2] and _long_sizes(source) == _long_sizes(result)
