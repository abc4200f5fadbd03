"""Weights that are packed in blocks of a few bits are multiplied out, as an NPU has a scale only for each channel."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.builder import GraphBuilder
from inlay.graph.cpu import CpuModel
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import attribute, attributes, dims, operand, operands, optional, rank, weights
from inlay.rewrite.editor import Editor, Replacement, Rewrite

# This is the index of the bias among the inputs of MatMulNBits.
_BIAS = 5


def rounds_its_input(node: ir.Node) -> bool:
    """From this `accuracy_level` on, ONNX Runtime may compute a MatMulNBits in fewer bits than float32."""
    return bool(attribute(node, "accuracy_level", 0) > 1)


def _result_for(node: ir.Node, index: int, given: Array, input_count: int | None = None) -> Floats:
    """What ONNX Runtime makes of the node with that array as its one computed input. So no packing is known here."""
    builder = GraphBuilder(f"the weights of {node.name}")
    inputs: list[ir.Value | None] = []
    for position, value in enumerate(node.inputs[:input_count]):
        if position == index:
            inputs.append(builder.input("given", given.shape, ir.DataType.from_numpy(given.dtype)))
        elif value is None:
            inputs.append(None)
        else:
            packed = ir.val(f"packed{position}", const_value=value.const_value)
            builder.graph.register_initializer(packed)
            inputs.append(packed)
    options = attributes(node)
    options.pop("accuracy_level", None)
    result = ir.val("result", ir.DataType.FLOAT)
    builder.graph.append(ir.node(node.op_type, inputs, options, outputs=[result], domain=node.domain))
    builder.graph.opset_imports[node.domain] = 1
    builder.graph.outputs.append(result)
    return CpuModel(builder.model()).run({"given": given})["result"]


def _own_integers(node: ir.Node, matrix: Floats) -> QuantizedWeight | None:
    """With one block to a column, the file's steps are a scale for each channel, and its integers can stay."""
    if node.op_type != "MatMulNBits" or attribute(node, "block_size") < len(matrix):
        return None
    scale = np.abs(weights(operand(node, 2))).ravel()
    scale = np.where(scale > 0, scale, scale.max())
    if not scale.all():
        return None
    steps = np.rint(matrix / scale)
    if np.abs(steps).max() > 127 or not np.allclose(steps * scale, matrix, rtol=1e-5, atol=0):
        return None
    return QuantizedWeight.symmetric(steps.astype(np.int8), scale, 1)


def _product(node: ir.Node, edit: Editor) -> Replacement:
    """A product is linear, so its result for an identity matrix is its weights."""
    if any(value.const_value is None for value in node.inputs[1:_BIAS] if value is not None):
        return None
    identity = np.eye(attribute(node, "K"), dtype=np.float32)
    matrix = _result_for(node, 0, identity, _BIAS)
    own = _own_integers(node, matrix)
    weight = edit.constant(matrix) if own is None else edit.given_weight(own)

    product = edit.op("MatMul", operand(node), weight)
    bias = optional(node, _BIAS)
    if bias is None:
        return product
    return edit.op("Add", product, bias)


def _lookup(node: ir.Node, edit: Editor) -> Replacement:
    packed, indices, *parameters = operands(node)
    if any(value.const_value is None for value in (packed, *parameters)):
        return None
    axis = attribute(node, "gather_axis", 0) % rank(packed)
    table = _result_for(node, 1, np.arange(dims(packed)[axis]))
    return edit.op("Gather", table, indices, axis=axis)


REWRITES: dict[str, Rewrite] = {"GatherBlockQuantized": _lookup, "MatMulBnb4": _product, "MatMulNBits": _product}
