"""Dynamic quantization, which finds each activation's scale in each run, becomes float operators on the same weights.

An NPU fixes its scales when it compiles, so they come from calibration, as for any float model.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import RESHAPES
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import attributes, both_ways, constant, made_by, operand, optional
from inlay.rewrite.editor import Editor, Replacement, Rewrite

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
# A bias that is added in integers is divided by the scale, and then passes through such nodes.
_ROUNDS_A_BIAS = ("Cast", "Floor", "Round", *RESHAPES)


def _quantizer(integers: ir.Value, zero_point: ir.Value | None) -> ir.Node | None:
    """The DynamicQuantizeLinear that gives both."""
    quantizer = made_by(integers, "DynamicQuantizeLinear")
    if quantizer is None or quantizer.outputs[0] is not integers or quantizer.outputs[2] is not zero_point:
        return None
    return quantizer


def _weight(
    integers: ir.Value, scale: Array | None, zero_point: ir.Value | None, axis: int, edit: Editor
) -> ir.Value | None:
    """Constant weights in real numbers, if they have one scale, or one for each index along the axis."""
    array = constant(integers)
    if array is None or scale is None:
        return None
    zeros = np.zeros((), array.dtype) if zero_point is None else constant(zero_point)
    axis %= array.ndim
    if zeros is None or not {scale.size, zeros.size} <= {1, array.shape[axis]}:
        return None
    if scale.size == zeros.size == 1:
        return edit.given_weight(QuantizedWeight(array, scale.reshape(()), zeros.reshape(())))
    scale, zeros = np.broadcast_arrays(scale.ravel(), zeros.ravel())
    return edit.given_weight(QuantizedWeight(array, scale.copy(), zeros.copy(), axis))


def _factors(scale: ir.Value) -> list[ir.Value]:
    product = made_by(scale, "Mul")
    if product is None:
        return [scale]
    return _factors(operand(product, 0)) + _factors(operand(product, 1))


def _constant_part(scale: ir.Value, quantizers: Sequence[ir.Node]) -> Array | None:
    """What is left of a product of scales without those of the quantizers, if that is constant."""
    factors = _factors(scale)
    for quantizer in quantizers:
        if quantizer.outputs[1] not in factors:
            return None
        factors.remove(quantizer.outputs[1])
    left = np.ones((), np.float32)
    for factor in factors:
        array = constant(factor)
        if array is None:
            return None
        left = np.asarray(left * array)
    return left


def _float_product(product: ir.Node, scale: ir.Value, edit: Editor) -> ir.Value | None:
    """The integer product, times the scale."""
    left = _quantizer(operand(product, 0), optional(product, 2))
    right = _quantizer(operand(product, 1), optional(product, 3))
    if left is None:
        return None
    op_type = product.op_type.removesuffix("Integer")
    weight_scale = _constant_part(scale, [quantizer for quantizer in (left, right) if quantizer])
    if weight_scale is None:
        return None
    if right is not None:
        result = edit.op(op_type, operand(left), operand(right), **attributes(product))
        return edit.op("Mul", result, weight_scale)

    # The scale was broadcast against the result, where a convolution has its channels before the axes of its kernel.
    axis = -1
    axes_after_channels = 0
    if op_type == "Conv":
        axis = 0
        axes_after_channels = len(operand(product, 1).shape or ()) - 2
    along_channels = (weight_scale.size, *[1] * axes_after_channels)
    if weight_scale.size > 1 and weight_scale.shape[-len(along_channels) :] != along_channels:
        return None
    weight = _weight(operand(product, 1), weight_scale, optional(product, 3), axis, edit)
    if weight is None:
        return None
    return edit.op(op_type, operand(left), weight, **attributes(product))


def _float_bias(steps: ir.Value, scale: ir.Value, edit: Editor) -> ir.Value | None:
    """The real bias, from the nodes that turn it into steps of the scale."""
    shape = steps.shape
    value = steps
    while rounding := made_by(value, *_ROUNDS_A_BIAS):
        value = operand(rounding)
    quotient = made_by(value, "Div")
    if quotient is None or quotient.inputs[1] is not scale or shape is None or not shape.is_static():
        return None
    bias = constant(operand(quotient))
    if bias is None or bias.size != np.prod(shape.numpy()):
        return None
    return edit.constant(bias.reshape(shape.numpy()))


def _scaled_product(node: ir.Node, edit: Editor) -> Replacement:
    """The Mul with which the spelled-out form ends: an integer product, perhaps a bias, a Cast, and the scales."""
    for unscaled, scale in both_ways(node):
        cast = made_by(unscaled, "Cast")
        if cast is None:
            continue
        product = made_by(operand(cast), *_INTEGER_PRODUCTS)
        if product is not None:
            return _float_product(product, scale, edit)
        for term, steps in both_ways(made_by(operand(cast), "Add")):
            product = made_by(term, *_INTEGER_PRODUCTS)
            if product is None:
                continue
            result = _float_product(product, scale, edit)
            bias = _float_bias(steps, scale, edit)
            if result is not None and bias is not None:
                return edit.op("Add", result, bias)
    return None


def _with_bias(product: ir.Value, bias: ir.Value | None, edit: Editor) -> ir.Value:
    if bias is None:
        return product
    return edit.op("Add", product, bias)


def _fused_product(node: ir.Node, edit: Editor) -> Replacement:
    weight = _weight(operand(node, 1), constant(operand(node, 2)), optional(node, 3), -1, edit)
    if weight is None:
        return None
    return _with_bias(edit.op("MatMul", operand(node), weight), optional(node, 4), edit)


def _real_operand(integers: ir.Value, scale: ir.Value, zero_point: ir.Value | None) -> ir.Value | None:
    """The tensor that was rounded to these integers, with this scale and zero point."""
    quantizer = _quantizer(integers, zero_point)
    if quantizer is None or quantizer.outputs[1] is not scale:
        return None
    return operand(quantizer)


def _product_to_float(node: ir.Node, edit: Editor) -> Replacement:
    left = _real_operand(operand(node, 0), operand(node, 2), optional(node, 4))
    right = _real_operand(operand(node, 1), operand(node, 3), optional(node, 5))
    if right is None:
        right = _weight(operand(node, 1), constant(operand(node, 3)), optional(node, 5), -1, edit)
    if left is None or right is None:
        return None
    return _with_bias(edit.op("MatMul", left, right), optional(node, 6), edit)


def _attention(node: ir.Node, edit: Editor) -> Replacement:
    x = _real_operand(operand(node, 0), operand(node, 3), optional(node, 6))
    weight = _weight(operand(node, 1), constant(operand(node, 4)), optional(node, 7), -1, edit)
    if x is None or weight is None:
        return None
    inputs = [x, weight, optional(node, 2), optional(node, 5), optional(node, 8)]
    return edit.contrib_op("Attention", len(node.outputs), *inputs, **attributes(node))


def _lstm(node: ir.Node, edit: Editor) -> Replacement:
    """Its weights are the standard's, transposed. Each direction has one scale, or one for each column."""
    matrices = []
    for weights_index, scale_index in ((1, 8), (2, 10)):
        integers = constant(optional(node, weights_index))
        scale = constant(optional(node, scale_index))
        zero_point = constant(optional(node, scale_index + 1))
        if integers is None or scale is None or zero_point is None:
            return None
        by_direction = (len(integers), 1, -1)
        steps = integers.astype(np.float32) - zero_point.reshape(by_direction)
        matrices.append((steps * scale.reshape(by_direction)).transpose(0, 2, 1))
    return edit.multi_op("LSTM", len(node.outputs), operand(node), *matrices, *node.inputs[3:8], **attributes(node))


REWRITES: dict[str, Rewrite] = {
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _fused_product,
    "MatMulIntegerToFloat": _product_to_float,
    "Mul": _scaled_product,
    "QAttention": _attention,
}
