"""Work out one node's output types, or its output values if all that it reads is constant."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.capi._pybind_state import get_all_operator_schema

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.operators import RESHAPES, is_standard
from inlay.graph.values import (
    attribute,
    dims,
    is_static,
    name_of,
    operand,
    operands,
    optional,
    origin,
    rank,
    results,
    scalar,
    subgraphs,
    weights,
)

MOST_SETTING_ELEMENTS = 256
# A larger constant, such as a huge Expand, is left to be computed at run time.
_MOST_FOLDED_ELEMENTS = 2**28
_RANDOM = ("Bernoulli", "Multinomial", "Random")


@functools.cache
def _runtime_operators() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in get_all_operator_schema())


@functools.cache
def schema_of(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    if not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)


def _schema_of_node(node: ir.Node) -> onnx.defs.OpSchema | None:
    assert node.graph is not None
    version = node.graph.opset_imports.get(node.domain, 1)
    return schema_of(node.domain, node.op_type, version)


def is_known(node: ir.Node) -> bool:
    """Whether ONNX Runtime has a definition of the node's operator."""
    return (node.domain, node.op_type) in _runtime_operators()


@contextlib.contextmanager
def working_on(node: ir.Node) -> Iterator[None]:
    """Rules and rewrites assume a valid node, and ONNX's own checks let many an invalid one through."""
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, ir.serde.SerdeError) as error:
        raise InputError(
            f'node "{origin(node)}" ({node.op_type}) has attributes or inputs that make no sense ({error!r}).',
            'export the model again; if it does run, report this, and give the node place = "cpu" in a --recipe',
        ) from error


def draws_random_numbers(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        ratio = optional(node, 1)
        training_mode = optional(node, 2)
        return training_mode is not None and scalar(training_mode) != 0 and scalar(ratio) != 0
    return node.op_type.startswith(_RANDOM)


def has_definition(node: ir.Node) -> bool:
    """Whether the standard defines the node's operator as a function of other operators."""
    schema: Any = _schema_of_node(node)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def infer_types(node: ir.Node) -> None:
    """Work out the types and shapes of the node's outputs. Failing that, they stay as the file declared them."""
    if any(value.type is None for value in operands(node)) or not is_known(node):
        return
    schema = _schema_of_node(node)
    if schema is None or not schema.has_type_and_shape_inference_function or any(subgraphs(node)):
        _infer_in_runtime(node)
    else:
        _infer_from_schema(node, schema)


def _infer_from_schema(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    types = {}
    settings = {}
    for value in operands(node):
        types[name_of(value)] = ir.serde.serialize_value(value).type
        if value.const_value is not None and value.const_value.size <= MOST_SETTING_ELEMENTS:
            settings[name_of(value)] = ir.serde.serialize_tensor(ir.tensor(value.const_value.numpy()))

    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, settings)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        given = ", ".join(_type_and_shape(value) for value in operands(node))
        raise InputError(
            f'node "{node.name}" ({node.op_type}) does not fit its inputs, {given}: {str(error).strip()[:240]}',
            "check any --shape; if that is right, export the model again",
        ) from None

    for value in results(node):
        type_proto = inferred.get(name_of(value))
        if type_proto is None or not type_proto.WhichOneof("value"):
            continue
        value.type = ir.serde.deserialize_type_proto_for_type(type_proto)
        shape = ir.serde.deserialize_type_proto_for_shape(type_proto)
        if shape is not None:
            value.shape = shape


def _type_and_shape(value: ir.Value) -> str:
    if not value.dtype:
        return f"?{value.shape}"
    return f"{value.dtype.name.lower()}{value.shape}"


def _infer_in_runtime(node: ir.Node) -> None:
    """ONNX Runtime knows its own operators, and sees into branches and loops."""
    model = extract([node], name_of(node), results(node))
    for value in model.graph.outputs:
        value.shape = None
    try:
        described = CpuModel(model, threads=1).outputs
    except InputError:
        return

    for value, output in zip(results(node), described, strict=True):
        if not output.type.startswith("tensor("):
            continue
        type_name = output.type.removeprefix("tensor(").removesuffix(")")
        value.type = ir.TensorType(ir.DataType[type_name.upper()])
        # An empty list may stand for an unknown rank as well as for a scalar.
        if output.shape:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in output.shape])


def evaluate(node: ir.Node) -> list[Array] | None:
    """The node's results, if they are the same at every run."""
    if is_standard(node) and node.op_type in ("Shape", "Size") and is_static(operand(node)):
        start = attribute(node, "start", 0)
        end = attribute(node, "end")
        shape = dims(operand(node))[start:end]
        if node.op_type == "Shape":
            return [np.array(shape, np.int64)]
        return [np.array(math.prod(shape), np.int64)]

    if not _is_foldable(node):
        return None

    # NumPy rearranges a constant without copying it, and without the cost of opening a session.
    if is_standard(node) and node.op_type in RESHAPES and is_static(node.outputs[0]):
        return [weights(operand(node)).reshape(dims(node.outputs[0]))]
    if is_standard(node) and node.op_type == "Transpose":
        return [weights(operand(node)).transpose(permutation(node))]

    try:
        model = extract([node], name_of(node), results(node))
        arrays = CpuModel(model, threads=1).run({})
    except InputError:
        return None
    return list(arrays.values())


def _is_foldable(node: ir.Node) -> bool:
    if any(value.const_value is None for value in operands(node)):
        return False
    if draws_random_numbers(node) or any(subgraphs(node)) or not is_known(node):
        return False
    for value in results(node):
        if not isinstance(value.type, ir.TensorType):
            return False
        if is_static(value) and math.prod(dims(value)) > _MOST_FOLDED_ELEMENTS:
            return False
    return True


def permutation(transpose: ir.Node) -> list[int]:
    reversed_axes = reversed(range(rank(operand(transpose))))
    return list(attribute(transpose, "perm", reversed_axes))
