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
from inlay.graph.operators import RESHAPES
from inlay.graph.values import (
    attribute,
    constant,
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
    return onnx.defs.get_schema(op_type, version, domain) if onnx.defs.has(op_type, version, domain) else None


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
        return optional(node, 2) is not None and 0 not in (scalar(optional(node, 1)), scalar(optional(node, 2)))
    return node.op_type.startswith(_RANDOM)


def has_definition(node: ir.Node) -> bool:
    """Whether the standard spells the node's operator in others."""
    assert node.graph is not None
    schema: Any = schema_of(node.domain, node.op_type, node.graph.opset_imports.get(node.domain, 1))
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def infer_types(node: ir.Node) -> None:
    """Work out the types and shapes of the node's outputs. Failing that, they stay as the file declared them."""
    assert node.graph is not None
    if any(value.type is None for value in operands(node)) or not is_known(node):
        return
    schema = schema_of(node.domain, node.op_type, node.graph.opset_imports.get(node.domain, 1))
    if schema is None or not schema.has_type_and_shape_inference_function or any(subgraphs(node)):
        _infer_in_runtime(node)
        return
    types = {name_of(value): ir.serde.serialize_value(value).type for value in operands(node)}
    settings = {
        name_of(value): ir.serde.serialize_tensor(ir.tensor(value.const_value.numpy()))
        for value in operands(node)
        if value.const_value is not None and value.const_value.size <= MOST_SETTING_ELEMENTS
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, settings)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        given = ", ".join(
            f"{value.dtype.name.lower() if value.dtype else '?'}{value.shape}" for value in operands(node)
        )
        raise InputError(
            f'node "{node.name}" ({node.op_type}) does not fit its inputs, {given}: {str(error).strip()[:240]}',
            "check any --shape; if that is right, export the model again",
        ) from None
    for value in results(node):
        if (found := inferred.get(name_of(value))) is not None and found.WhichOneof("value"):
            value.type = ir.serde.deserialize_type_proto_for_type(found)
            shape = ir.serde.deserialize_type_proto_for_shape(found)
            value.shape = value.shape if shape is None else shape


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
        if output.type.startswith("tensor("):
            value.type = ir.TensorType(ir.DataType[output.type[7:-1].upper()])
            if output.shape:  # An empty list also stands for an unknown rank.
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in output.shape])


def evaluate(node: ir.Node) -> list[Array] | None:
    """The node's results, if they are the same at every run."""
    if node.domain == "" and node.op_type in ("Shape", "Size") and is_static(operand(node)):
        shape = dims(operand(node))[attribute(node, "start", 0) : attribute(node, "end")]
        return [np.array(shape if node.op_type == "Shape" else math.prod(shape), np.int64)]
    if any(value.const_value is None for value in operands(node)) or draws_random_numbers(node):
        return None
    if any(subgraphs(node)) or not is_known(node) or not all(isinstance(v.type, ir.TensorType) for v in results(node)):
        return None
    if any(is_static(value) and math.prod(dims(value)) > _MOST_FOLDED_ELEMENTS for value in results(node)):
        return None
    first = constant(node.inputs[0]) if node.inputs and node.domain == "" else None
    if first is not None and node.op_type in RESHAPES and is_static(node.outputs[0]):
        return [first.reshape(dims(node.outputs[0]))]
    if first is not None and node.op_type == "Transpose":
        return [first.transpose(permutation(node))]
    try:
        return list(CpuModel(extract([node], name_of(node), results(node)), threads=1).run({}).values())
    except InputError:
        return None


def permutation(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm", range(rank(operand(transpose)))[::-1]))
