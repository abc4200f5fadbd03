"""Questions about a graph's tensors and nodes."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from inlay.graph.arrays import Array

# Keys of `meta`. A kept tensor survives every rewrite under its name: the user cuts there, or gave it an encoding.
KEPT = "kept"
GIVEN_WEIGHT = "given_weight"
GIVEN_ZERO_POINT = "given_zero_point"
ORIGIN = "origin"
HOST_WORK = "host_work"  # a node that Inlay added to run on the CPU, which is no fallback of the user's
ORIGINAL_OPERATOR = "users_operator"  # where the user's file calls it otherwise
PASSED_THROUGH = "passed_through"  # of an opaque node: the operator of a TFLite file that it stands for
MULTIPLY_ADDS = "multiply_adds"  # of such a node
HAS_EFFECT = "has_effect"  # of a tensor whose node must run even if nothing reads it


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def weights(value: ir.Value | None) -> Array:
    """The array of a tensor that is known to be constant."""
    array = constant(value)
    assert array is not None
    return array


def scalar(value: ir.Value | None) -> float | None:
    """The number that a constant of one element holds."""
    tensor = None if value is None else value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def integers(value: ir.Value | None) -> list[int] | None:
    array = constant(value)
    return None if array is None else [int(number) for number in array.ravel()]


def is_static(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.shape.is_static()


def dims(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, value.name
    return value.shape.numpy()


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
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None, node.name
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses() or value.is_graph_output() or value.meta.get(HAS_EFFECT))


def is_passed_through(node: ir.Node) -> bool:
    return PASSED_THROUGH in node.meta


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that the node is asked for: optional ones that are left out have no name."""
    return [value for value in node.outputs if value.name]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH)


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's operands, and what its branches or loop body read from outside themselves."""
    inner = (value for graph in subgraphs(node) for each in graph for value in reads(each) if value.graph is not graph)
    return [*operands(node), *inner]


def is_private(value: ir.Value) -> bool:
    """Whether a rewrite may change or drop the tensor: one node reads it, and nobody has named it."""
    return len(value.consumers()) == 1 and not value.is_graph_output() and not value.meta.get(KEPT)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.domain == "" and node.op_type in op_types else None


def privately_made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    return made_by(value, *op_types) if value is not None and is_private(value) else None


def both_ways(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, in either order."""
    return [] if node is None else [(operand(node), operand(node, 1)), (operand(node, 1), operand(node))]


def axis_of(node: ir.Node, default: int) -> int:
    return int(attribute(node, "axis", default)) % max(rank(operand(node)), 1)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Reduce node, in order, or None if they are not constant."""
    count = rank(operand(node))
    given = optional(node, 1)
    axes = [] if given is None else integers(given)
    if axes == [] and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(count))
    return None if axes is None else sorted({axis % count for axis in axes})
