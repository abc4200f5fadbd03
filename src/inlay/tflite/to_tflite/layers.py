"""Write convolutions, pools and matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from inlay.graph.layout import held_shape, is_fully_connected, plain
from inlay.graph.operators import Window, windows
from inlay.graph.values import attribute, name_of, operand, operands, rank
from inlay.tflite.objects import Tensor
from inlay.tflite.to_tflite.common import NHWC, padded, write_keeping_encoding, write_requantizing
from inlay.tflite.vocabulary import LONGEST_PADDED_STRIDE, SAME, VALID
from inlay.tflite.writer import Writer


def convolution(node: ir.Node, writer: Writer) -> None:
    axes = windows(node)
    weight, bias = writer.quantization.layers[name_of(node)]
    x, options = _input_and_window_options(node, writer, axes)
    options["dilationHFactor"] = axes[0].dilation
    options["dilationWFactor"] = axes[1].dilation

    output_channels, channels_per_group = weight.integers.shape[:2]
    groups = attribute(node, "group", 1)
    if groups > 1 and channels_per_group == 1:
        code = "DEPTHWISE_CONV_2D"
        kind = "DepthwiseConv2D"
        weight = weight.transposed([1, 2, 3, 0])
        options["depthMultiplier"] = output_channels // groups
    else:
        code = "CONV_2D"
        kind = "Conv2D"
        weight = weight.transposed([0, 2, 3, 1])
    inputs = [x, writer.weight(weight, "weights"), writer.weight(bias, "bias")]
    write_requantizing(node, writer, NHWC, code, inputs, kind, **options)


def transposed_convolution(node: ir.Node, writer: Writer) -> None:
    """With any other padding than SAME, the whole result is computed, and the padding is cut from it."""
    down, across = windows(node)
    weight, bias = writer.quantization.layers[name_of(node)]
    value = node.outputs[0]
    shape = held_shape(value, NHWC)
    whole_shape = [shape[0], _unpadded_output(down), _unpadded_output(across), shape[3]]
    if whole_shape != shape and _has_same_padding(down) and _has_same_padding(across):
        padding = SAME
        result = writer.tensor(shape, writer.encoding(value))
    else:
        padding = VALID
        result = writer.tensor(whole_shape, writer.encoding(value))

    weights = writer.weight(weight.transposed([1, 2, 3, 0]), "weights")
    output_shape = writer.integers(result.shape)
    x = writer.read(operand(node), NHWC)
    inputs = [output_shape, weights, x, writer.weight(bias, "bias")]
    options = {"padding": padding, "strideH": down.stride, "strideW": across.stride}
    writer.op("TRANSPOSE_CONV", inputs, result, "TransposeConv", **options)

    if list(result.shape) != shape:
        starts = writer.integers([0, down.before, across.before, 0])
        sizes = writer.integers(shape)
        result = writer.op("SLICE", [result, starts, sizes], writer.like(result, shape), "Slice")
    writer.define(value, result, NHWC)


def _unpadded_output(axis: Window) -> int:
    """The size of a transposed convolution's result along one axis, before any padding is cut from it."""
    return (axis.size - 1) * axis.stride + axis.kernel


def _has_same_padding(axis: Window) -> bool:
    """A transposed convolution has SAME padding if the convolution from its result back to its input has."""
    backwards = replace(axis, size=axis.output, output=axis.size)
    return backwards.is_same and axis.output == axis.size * axis.stride


def pool(node: ir.Node, writer: Writer) -> None:
    axes = windows(node)
    x, options = _input_and_window_options(node, writer, axes)
    options["filterHeight"] = axes[0].kernel
    options["filterWidth"] = axes[1].kernel
    code = "MAX_POOL_2D" if node.op_type == "MaxPool" else "AVERAGE_POOL_2D"
    write_keeping_encoding(node, writer, NHWC, code, [x], "Pool2D", **options)


def _input_and_window_options(node: ir.Node, writer: Writer, axes: Sequence[Window]) -> tuple[Tensor, dict[str, int]]:
    """The input gets a PAD of its own if the operator cannot pad it."""
    down, across = axes
    x = writer.read(operand(node), NHWC)
    options = {"padding": VALID, "strideH": down.stride, "strideW": across.stride}
    if not down.is_padded and not across.is_padded:
        return x, options
    if _can_use_same_padding(node, axes):
        options["padding"] = SAME
        return x, options

    amounts = [(0, 0), (down.before, down.needed_after), (across.before, across.needed_after), (0, 0)]
    fill = -math.inf if node.op_type == "MaxPool" else 0
    return padded(writer, x, amounts, fill), options


def _can_use_same_padding(node: ir.Node, axes: Sequence[Window]) -> bool:
    """TFLite pads only as SAME does, and an average then leaves the padding out."""
    if attribute(node, "count_include_pad", 0):
        return False
    if node.op_type == "AveragePool":  # The rules let one that leaves the padding out through only if that is SAME.
        return True
    return all(axis.is_same and axis.stride <= LONGEST_PADDED_STRIDE for axis in axes)


def matrix_product(node: ir.Node, writer: Writer) -> None:
    if is_fully_connected(node):
        _fully_connected(node, writer)
    else:
        _batch_matmul(node, writer)


def _fully_connected(node: ir.Node, writer: Writer) -> None:
    value = operand(node)
    weight, bias = writer.quantization.layers[name_of(node)]
    if not attribute(node, "transB", 0):
        weight = weight.transposed([1, 0])
    if value in writer.shuffles:  # The input was flattened without a transpose, so the weights follow its order.
        weight = replace(weight, integers=weight.integers[:, writer.shuffles[value]])

    x = writer.read(value, plain(rank(value)))
    inputs = [x, writer.weight(weight, "weights"), writer.weight(bias, "bias")]
    order = plain(rank(node.outputs[0]))
    write_requantizing(node, writer, order, "FULLY_CONNECTED", inputs, "FullyConnected", keepNumDims=rank(value) != 2)


def _batch_matmul(node: ir.Node, writer: Writer) -> None:
    inputs = []
    for index, value in enumerate(operands(node)):
        centred_encoding = writer.quantization.operands.get((name_of(node), index))
        inputs.append(writer.read(value, plain(rank(value)), centred_encoding))
    write_requantizing(node, writer, plain(rank(node.outputs[0])), "BATCH_MATMUL", inputs, "BatchMatMul")
