"""Any Resize becomes, along each axis in turn, a gather or a product with a constant matrix."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import IR_VERSION
from inlay.graph.cpu import CpuModel
from inlay.graph.operators import resize_scales
from inlay.graph.values import attribute, attributes, dims, integers, is_float, operand, operands, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    target = dims(node.outputs[0])
    is_cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or not is_float(value) or any(each.const_value is None for each in operands(node)[1:]):
        return None
    for axis, scale in enumerate(resize_scales(node)):
        if scale == 1:
            continue
        matrix = _matrix(node, dims(value)[axis], target[axis], scale)
        if matrix.shape[1] != target[axis]:
            return None
        if np.isin(matrix, (0, 1)).all():
            value = edit.take(value, axis, matrix.argmax(axis=0))
        else:
            value = edit.move_axis(edit.op("MatMul", edit.move_axis(value, axis, -1), matrix), -1, axis)
    return value


def _matrix(node: ir.Node, size: int, output: int, scale: float) -> Floats:
    """Resizing is linear, so ONNX Runtime's own result for an identity matrix is the matrix that does it."""
    by_size = bool(integers(optional(node, 3))) and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    setting = np.array([1, 1, size, output]) if by_size else np.array([1, 1, 1, scale], np.float32)
    identity = ir.val("identity", ir.DataType.FLOAT, [1, 1, size, size])
    wanted = ir.val("wanted", const_value=ir.tensor(setting))
    options = {key: value for key, value in attributes(node).items() if key not in ("axes", "keep_aspect_ratio_policy")}
    resize = ir.node("Resize", [identity, None, *[None] * by_size, wanted], options)
    graph = ir.Graph(
        [identity], resize.outputs, nodes=[resize], initializers=[wanted], opset_imports={"": 21}, name=node.name
    )
    (matrix,) = (
        CpuModel(ir.Model(graph, ir_version=IR_VERSION))
        .run({"identity": np.eye(size, dtype=np.float32)[None, None]})
        .values()
    )
    return np.asarray(matrix[0, 0])
