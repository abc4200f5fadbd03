"""Give every tensor its shape, compute what does not depend on the inputs' values, and settle each node's form."""

import math

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.infer import infer_types
from inlay.graph.tensors import MAX_ELEMENTS, spelled
from inlay.graph.values import (
    ORIGIN,
    attribute,
    constant,
    dims,
    is_static,
    known_sizes,
    name_of,
    node_outputs,
    operand,
    origin,
    scalar,
)
from inlay.rewrite.conform import conform
from inlay.rewrite.dequantize import dequantize
from inlay.rewrite.editor import Editor, Replacement, apply, unique_name
from inlay.rewrite.shapes import Shapes, fits_shape

_OTHER_FLOATS = (ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fold_constants(graph: ir.Graph, given_shapes: Shapes) -> None:
    """Replace nodes of constants by their values, in one pass, as each is settled before its readers."""
    for node in graph:
        if node.op_type == "If" and scalar(node.inputs[0]) is not None:
            _take_branch(graph, node)
            continue
        if conform(node):
            continue
        infer_types(node)
        for value in node.outputs:
            if value.name in given_shapes:
                _give_shape(value, given_shapes[name_of(value)])
        _refuse_impossible_sizes(node)
        # A constant that is an output of the graph needs this node to give it.
        gives_an_output = node.op_type == "Identity" and node.outputs[0].is_graph_output()
        if not gives_an_output and apply(_fold, node) is None:
            dequantize(node)


def _give_shape(value: ir.Value, shape: tuple[int, ...]) -> None:
    known = known_sizes(value)
    if known is not None and not fits_shape(known, shape):
        raise InputError(
            f'"{value.name}" has shape {spelled(known)}, which {spelled(shape)} does not fit.',
            "keep the sizes that the model fixes",
        )
    value.shape = ir.Shape(shape)


def _refuse_impossible_sizes(node: ir.Node) -> None:
    for value in node.outputs:
        if not is_static(value):
            continue
        shape = dims(value)
        # An axis of size 0 must not hide that the others are too large.
        elements = math.prod(size for size in shape if size != 0)
        if min(shape, default=0) < 0 or elements > MAX_ELEMENTS:
            raise InputError(
                f'node "{node.name}" makes a tensor of shape {spelled(shape)}, '
                f"and a tensor holds from 0 to {MAX_ELEMENTS:,} elements.",
                "check any --shape; if that is right, export the model again",
            )


def _fold(node: ir.Node, edit: Editor) -> Replacement:
    constants = edit.folded(node)
    if constants is None:
        return None
    # An optional output that the node leaves out has no name, and no constant.
    replacement: list[ir.Value | None] = []
    for output in node.outputs:
        if output.name:
            replacement.append(constants.pop(0))
        else:
            replacement.append(None)
    return replacement


def _take_branch(graph: ir.Graph, node: ir.Node) -> None:
    """Replace an If whose condition is constant by its branch. Its nodes follow the If, so they are folded next."""
    if scalar(operand(node)):
        branch = node.attributes["then_branch"].as_graph()
    else:
        branch = node.attributes["else_branch"].as_graph()
    moved = list(branch)
    outputs = list(branch.outputs)
    branch.outputs.clear()
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.name = unique_name(graph, f"{node.name}/{name}")
        graph.register_initializer(value)
    branch.remove(moved)

    for inner_node in moved:
        users_name = inner_node.name
        inner_node.name = unique_name(graph, f"{node.name}/{users_name or inner_node.op_type}")
        inner_node.meta[ORIGIN] = users_name or inner_node.name
        for value in inner_node.outputs:
            if value.name:
                value.name = unique_name(graph, f"{node.name}/{value.name}")

    for old, new in zip(node.outputs, outputs, strict=True):
        result = ir.Value(name=name_of(old))
        copy = ir.node("Identity", [new], outputs=[result], name=unique_name(graph, name_of(node)))
        copy.meta[ORIGIN] = origin(node)
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        moved.append(copy)
    graph.insert_after(node, moved)
    Editor(node).finish([])


def compute_in_float32(model: ir.Model) -> None:
    """The quantizer decides each tensor's precision, so what the exporter chose is dropped."""
    for graph in model.graphs():
        for node in graph:
            _refuse_bits_of_other_floats(node)
        for value in (*graph.inputs, *graph.initializers.values(), *node_outputs(graph)):
            _convert_value(value)
        for node in graph:
            _convert_attributes(node)


def _refuse_bits_of_other_floats(node: ir.Node) -> None:
    if node.op_type != "BitCast":
        return
    if operand(node).dtype in _OTHER_FLOATS or attribute(node, "to") in _OTHER_FLOATS:
        raise InputError(
            f'node "{node.name}" takes the bits of a half or a double, and Inlay computes in float32.',
            "leave it out of the model",
        )


def _convert_value(value: ir.Value) -> None:
    if not isinstance(value.type, ir.TensorType) or value.dtype not in _OTHER_FLOATS:
        return
    value.type = ir.TensorType(ir.DataType.FLOAT)
    array = constant(value)
    if array is not None:
        value.const_value = ir.tensor(_as_float32(array))


def _convert_attributes(node: ir.Node) -> None:
    for name, found in list(node.attributes.items()):
        if name in ("to", "dtype") and found.value in _OTHER_FLOATS:
            node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
        elif found.type == ir.AttributeType.TENSOR and found.value.dtype in _OTHER_FLOATS:
            array = _as_float32(found.value.numpy())
            node.attributes.add(ir.AttrTensor(name, ir.tensor(array)))


def _as_float32(array: Array) -> Array:
    """A finite double that is too large for float32 stays finite."""
    if array.dtype == np.float64:
        largest = np.finfo(np.float32).max
        array = np.where(np.isfinite(array), array.clip(-largest, largest), array)
    return np.asarray(array, np.float32)
