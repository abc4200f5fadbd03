"""Questions about a graph's tensors and nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from inlay.graph.arrays import Array

# The names below are keys of the `meta` of a tensor or a node.

# A kept tensor survives every rewrite under its name: the user cuts there, or gave it an encoding.
KEPT = "kept"
# A constant that came quantized has its integers and scales here.
GIVEN_WEIGHT = "given_weight"
# A tensor that came quantized has its zero point here, as a signed number.
GIVEN_ZERO_POINT = "given_zero_point"
# Such a tensor's node must run even if nothing reads it.
HAS_EFFECT = "has_effect"
# A node has here the name of the user's node that it came from.
ORIGIN = "origin"
# Inlay added such a node to run on the CPU, so it is not reported as a fallback.
HOST_WORK = "host_work"
# A node has here the name that the user's file gives its operator, if that is not ONNX's name.
ORIGINAL_OPERATOR = "users_operator"
# An opaque node has here the operator of a TFLite file that it stands for, and that operator's multiply-adds.
PASSED_THROUGH = "passed_through"
MULTIPLY_ADDS = "multiply_adds"
# A node with this key is part of an operator that decodes and suppresses boxes, which only a CPU does well.
POSTPROCESSES = "postprocesses"
# An input with this key lies in memory as its shape says, as a camera's frame must.
HELD_AS_DECLARED = "held_as_declared"


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def weights(value: ir.Value | None) -> Array:
    """The array of a tensor that is known to be constant."""
    array = constant(value)
    assert array is not None
    return array


def scalar(value: ir.Value | None) -> float | None:
    """The number that a constant of one element holds."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def integers(value: ir.Value | None) -> list[int] | None:
    array = constant(value)
    if array is None:
        return None
    return [int(number) for number in array.ravel()]


def is_static(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.shape.is_static()


def dims(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, value.name
    return value.shape.numpy()


def known_sizes(value: ir.Value) -> list[int | None] | None:
    """The tensor's shape, with None for each size that is not fixed. None if even the rank is unknown."""
    if value.shape is None:
        return None
    sizes: list[int | None] = []
    for size in value.shape:
        if isinstance(size, int):
            sizes.append(size)
        else:
            sizes.append(None)
    return sizes


def rank(value: ir.Value) -> int:
    assert value.shape is not None, value.name
    return len(value.shape)


def is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def origin(node: ir.Node) -> str:
    """The name of the user's node that this one came from."""
    return str(node.meta.get(ORIGIN, node.name))


def original_operators(original: ir.Graph) -> dict[str, str]:
    """The user's nodes, each with its operator. Several nodes here can stand for one of a TFLite file."""
    return {origin(node): node.meta.get(ORIGINAL_OPERATOR, node.op_type) for node in original}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None, node.name
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """The node's input at this index, or None if the node leaves it out."""
    if index >= len(node.inputs):
        return None
    return node.inputs[index]


def optional_scalar(node: ir.Node, index: int, default: float) -> float | None:
    """The number that an input holds, or the default if the node leaves it out. None if it is no constant number."""
    value = optional(node, index)
    if value is None:
        return default
    return scalar(value)


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses() or value.is_graph_output() or value.meta.get(HAS_EFFECT))


def has_used_outputs(node: ir.Node, start: int) -> bool:
    """Whether any of the node's outputs is used, from this index on."""
    return any(is_used(value) for value in node.outputs[start:])


def is_passed_through(node: ir.Node) -> bool:
    return PASSED_THROUGH in node.meta


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that the node is asked for: optional ones that are left out have no name."""
    return [value for value in node.outputs if value.name]


def node_outputs(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Every output of these nodes, in order."""
    outputs: list[ir.Value] = []
    for node in nodes:
        outputs.extend(node.outputs)
    return outputs


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.as_graph()


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's operands, and what its branches or loop body read from outside themselves."""
    values = operands(node)
    for graph in subgraphs(node):
        for inner_node in graph:
            for value in reads(inner_node):
                if value.graph is not graph:
                    values.append(value)
    return values


def is_private(value: ir.Value) -> bool:
    """Whether a rewrite may change or drop the tensor: one node reads it, and nobody has named it."""
    return len(value.consumers()) == 1 and not value.is_graph_output() and not value.meta.get(KEPT)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The tensor's producer, if that is one of these standard operators."""
    if value is None:
        return None
    node = value.producer()
    if node is None or node.domain != "" or node.op_type not in op_types:
        return None
    return node


def privately_made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The same, but only if a rewrite may change or drop the tensor."""
    if value is None or not is_private(value):
        return None
    return made_by(value, *op_types)


def both_ways(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, in either order."""
    if node is None:
        return []
    left = operand(node)
    right = operand(node, 1)
    return [(left, right), (right, left)]


def axis_of(node: ir.Node, default: int) -> int:
    return int(attribute(node, "axis", default)) % max(rank(operand(node)), 1)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Reduce node, in order, or None if they are not constant."""
    axis_count = rank(operand(node))
    axes: list[int] | None = []
    if optional(node, 1) is not None:
        axes = integers(operand(node, 1))
    if axes is None:
        return None
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(axis_count))
    return sorted({axis % axis_count for axis in axes})
