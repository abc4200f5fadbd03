"""Any Resize becomes, along each axis in turn, a gather or a product with a constant matrix."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import IR_VERSION
from inlay.graph.cpu import CpuModel
from inlay.graph.operators import resize_scales, setting_inputs
from inlay.graph.values import attribute, attributes, dims, integers, is_float, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    output_shape = dims(node.outputs[0])
    is_cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or not is_float(value) or any(setting.const_value is None for setting in setting_inputs(node)):
        return None

    for axis, scale in enumerate(resize_scales(node)):
        if scale == 1:
            continue
        matrix = _matrix(node, dims(value)[axis], output_shape[axis], scale)
        if matrix.shape[1] != output_shape[axis]:
            return None
        only_picks_elements = np.isin(matrix, (0, 1)).all()
        if only_picks_elements:
            value = edit.take(value, axis, matrix.argmax(axis=0))
        else:
            resized = edit.op("MatMul", edit.move_axis(value, axis, -1), matrix)
            value = edit.move_axis(resized, -1, axis)
    return value


def _matrix(node: ir.Node, size: int, output: int, scale: float) -> Floats:
    """Resizing is linear, so ONNX Runtime's own result for an identity matrix is the matrix that does it."""
    identity = ir.val("identity", ir.DataType.FLOAT, [1, 1, size, size])
    has_sizes = bool(integers(optional(node, 3)))
    if has_sizes and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        setting = ir.val("sizes", const_value=ir.tensor(np.array([1, 1, size, output])))
        inputs = [identity, None, None, setting]
    else:
        setting = ir.val("scales", const_value=ir.tensor(np.array([1, 1, 1, scale], np.float32)))
        inputs = [identity, None, setting]

    options = attributes(node)
    options.pop("axes", None)
    options.pop("keep_aspect_ratio_policy", None)
    resized = ir.Value(name="resized")
    resize = ir.node("Resize", inputs, options, outputs=[resized])
    graph = ir.Graph(
        [identity], [resized], nodes=[resize], initializers=[setting], opset_imports={"": 21}, name=node.name
    )

    model = CpuModel(ir.Model(graph, ir_version=IR_VERSION))
    arrays = model.run({"identity": np.eye(size, dtype=np.float32)[None, None]})
    return np.asarray(arrays["resized"][0, 0])
