"""Give every tensor its shape, and compute whatever does not depend on the inputs' values."""

import math

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.infer import infer_types
from inlay.graph.quantized import quantized_weight
from inlay.graph.tensors import MAX_ELEMENTS, spelled
from inlay.graph.values import (
    GIVEN_WEIGHT,
    ORIGIN,
    attribute,
    constant,
    dims,
    is_static,
    name_of,
    operand,
    origin,
    scalar,
)
from inlay.rewrite.editor import Editor, Replacement, apply, unique_name
from inlay.rewrite.shapes import Shapes

_OTHER_FLOATS = (ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fold_constants(graph: ir.Graph, given_shapes: Shapes) -> None:
    """Replace nodes of constants by their values, in one pass, as each is settled before its readers."""
    for node in graph:
        if node.op_type == "If" and scalar(node.inputs[0]) is not None:
            _take_branch(graph, node)
            continue
        infer_types(node)
        for value in node.outputs:
            if value.name in given_shapes:
                _give_shape(value, given_shapes[name_of(value)])
        _refuse_impossible_sizes(node)
        if not (node.op_type == "Identity" and node.outputs[0].is_graph_output()):
            apply(_fold, node)


def _give_shape(value: ir.Value, shape: tuple[int, ...]) -> None:
    known = (
        [None] * len(shape)
        if value.shape is None
        else [each if isinstance(each, int) else None for each in value.shape]
    )
    if len(known) != len(shape) or any(size not in (None, given) for size, given in zip(known, shape, strict=True)):
        raise InputError(
            f'"{value.name}" has shape {spelled(known)}, which {spelled(shape)} does not fit.',
            "keep the sizes that the model fixes",
        )
    value.shape = ir.Shape(shape)


def _refuse_impossible_sizes(node: ir.Node) -> None:
    for value in filter(is_static, node.outputs):
        if min(dims(value), default=0) < 0 or math.prod(size or 1 for size in dims(value)) > MAX_ELEMENTS:
            raise InputError(
                f'node "{node.name}" makes a tensor of shape {spelled(dims(value))}, '
                f"and a tensor holds from 0 to {MAX_ELEMENTS:,} elements.",
                "check any --shape; if that is right, export the model again",
            )


def _fold(node: ir.Node, edit: Editor) -> Replacement:
    if (weight := quantized_weight(node)) is not None:
        value = edit.constant(weight.real())
        value.meta[GIVEN_WEIGHT] = weight
        return value
    values = edit.folded(node)
    return None if values is None else [values.pop(0) if output.name else None for output in node.outputs]


def _take_branch(graph: ir.Graph, node: ir.Node) -> None:
    """The branch's nodes follow the If, so they are the next to be folded."""
    branch = node.attributes["then_branch" if scalar(operand(node)) else "else_branch"].as_graph()
    moved = list(branch)
    outputs = list(branch.outputs)
    branch.outputs.clear()
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.name = unique_name(graph, f"{node.name}/{name}")
        graph.register_initializer(value)
    branch.remove(moved)
    for inner in moved:
        given = inner.name
        inner.name = unique_name(graph, f"{node.name}/{given or inner.op_type}")
        inner.meta[ORIGIN] = given or inner.name
        for value in inner.outputs:
            value.name = value.name and unique_name(graph, f"{node.name}/{value.name}")
    for old, new in zip(node.outputs, outputs, strict=True):
        copy = ir.node("Identity", [new], outputs=[ir.Value(name=name_of(old))], name=unique_name(graph, name_of(node)))
        old.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
        copy.meta[ORIGIN] = origin(node)
        moved.append(copy)
    graph.insert_after(node, moved)
    Editor(node).finish([])


def compute_in_float32(model: ir.Model) -> None:
    """The quantizer decides each tensor's precision, so what the exporter chose is dropped."""
    for graph in model.graphs():
        for node in graph:
            if node.op_type == "BitCast" and {operand(node).dtype, attribute(node, "to")} & set(_OTHER_FLOATS):
                raise InputError(
                    f'node "{node.name}" takes the bits of a half or a double, and Inlay computes in float32.',
                    "leave it out of the model",
                )
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            if isinstance(value.type, ir.TensorType) and value.dtype in _OTHER_FLOATS:
                value.type = ir.TensorType(ir.DataType.FLOAT)
                if (array := constant(value)) is not None:
                    value.const_value = ir.tensor(_as_float32(array))
        for node in graph:
            for name, found in list(node.attributes.items()):
                if name in ("to", "dtype") and found.value in _OTHER_FLOATS:
                    node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
                elif found.type == ir.AttributeType.TENSOR and found.value.dtype in _OTHER_FLOATS:
                    node.attributes.add(ir.AttrTensor(name, ir.tensor(_as_float32(found.value.numpy()))))


def _as_float32(array: Array) -> Array:
    largest = np.finfo(np.float32).max
    wide = array.dtype == np.float64
    return np.asarray(np.where(np.isfinite(array), array.clip(-largest, largest), array) if wide else array, np.float32)
