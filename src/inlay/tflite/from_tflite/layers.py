"""Read convolutions, pools and matrix products."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from inlay.graph.values import dims
from inlay.tflite.from_tflite.common import reshaped, with_fused_activation
from inlay.tflite.reader import Reader, Translated
from inlay.tflite.vocabulary import SAME, VALID


def convolution(reader: Reader) -> Translated:
    image, weight = reader.operator.inputs[:2]
    if reader.operator.code == "CONV_2D":
        kernel = reader.weights(weight, [0, 3, 1, 2])
    else:
        # A depthwise kernel has its output channels last.
        kernel = reader.weights(weight, [3, 0, 1, 2])
    output_channels, channels_per_group, *kernel_shape = dims(kernel)
    groups, left_over = divmod(reader.shape()[3], channels_per_group)
    if left_over or output_channels % groups:
        raise ValueError("its weights do not fit its input")

    x = reader.value(image, channels_first=True)
    bias = _optional_bias(reader, 2, output_channels)
    window = _window_attributes(reader, kernel_shape)
    result = reader.op("Conv", x, kernel, *bias, group=groups, **window)
    return Translated([with_fused_activation(reader, result)], channels_first=True)


def convolution_3d(reader: Reader) -> Translated:
    kernel = reader.weights(reader.operator.inputs[1], [4, 3, 0, 1, 2])
    output_channels, input_channels, *kernel_shape = dims(kernel)
    if input_channels != reader.shape()[4]:
        raise ValueError("its weights do not fit its input")
    x = reader.op("Transpose", reader.operand(0), perm=[0, 4, 1, 2, 3])
    bias = _optional_bias(reader, 2, output_channels)
    result = reader.op("Conv", x, kernel, *bias, **_window_attributes(reader, kernel_shape))
    return Translated([reader.op("Transpose", with_fused_activation(reader, result), perm=[0, 2, 3, 4, 1])])


def transposed_convolution(reader: Reader) -> Translated:
    """Its operands are the shape of its result, the weights, the image and the bias."""
    kernel = reader.weights(reader.operator.inputs[1], [3, 0, 1, 2])
    strides = [reader.option("strideH"), reader.option("strideW")]
    input_shape = reader.shape(2)
    output_shape = reader.setting(0).tolist()

    pads_before = []
    pads_after = []
    output_padding = []
    axes = zip(input_shape[1:3], output_shape[1:3], dims(kernel)[2:], strides, strict=True)
    for input_size, output_size, kernel_size, stride in axes:
        # It is padded as the convolution is that leads from its result back to its input.
        before = _total_padding(reader, output_size, kernel_size, stride) // 2
        whole_size = (input_size - 1) * stride + kernel_size
        excess = whole_size - before - output_size
        pads_before.append(before)
        pads_after.append(max(excess, 0))
        output_padding.append(max(-excess, 0))
    if dims(kernel)[0] != input_shape[3]:
        raise ValueError("its weights do not fit its input")

    x = reader.value(reader.operator.inputs[2], channels_first=True)
    bias = _optional_bias(reader, 3, dims(kernel)[1])
    pads = pads_before + pads_after
    result = reader.op("ConvTranspose", x, kernel, *bias, strides=strides, pads=pads, output_padding=output_padding)
    return Translated([with_fused_activation(reader, result)], channels_first=True)


def pool(reader: Reader) -> Translated:
    window = _window_attributes(reader, [reader.option("filterHeight"), reader.option("filterWidth")])
    x = reader.value(reader.operator.inputs[0], channels_first=True)
    if reader.operator.code == "MAX_POOL_2D":
        result = reader.op("MaxPool", x, **window)
    else:
        result = reader.op("AveragePool", x, **window)
    return Translated([with_fused_activation(reader, result)], channels_first=True)


def fully_connected(reader: Reader) -> Translated:
    if reader.option("weightsFormat"):
        raise NotImplementedError
    x = reader.operand(0)
    weight = reader.operand(1)
    output_features, input_features = dims(weight)

    is_matrix = dims(x)[1:] == (input_features,)
    rows = x
    if not is_matrix:
        rows = reshaped(reader, x, [-1, input_features])
    bias = _optional_bias(reader, 2, output_features)
    result = reader.op("Gemm", rows, weight, *bias, transB=1)
    result = with_fused_activation(reader, result)
    if reader.option("keepNumDims") and not is_matrix:
        result = reshaped(reader, result, [*dims(x)[:-1], output_features])
    return Translated([result])


def batch_matmul(reader: Reader) -> Translated:
    left = _matrices(reader, 0, is_transposed=reader.option("adjX"))
    right = _matrices(reader, 1, is_transposed=reader.option("adjY"))
    return Translated([reader.op("MatMul", left, right)])


def _matrices(reader: Reader, index: int, *, is_transposed: bool) -> ir.Value:
    rank = len(reader.shape(index))
    order = None
    if is_transposed:
        order = [*range(rank - 2), rank - 1, rank - 2]
    return reader.weights(reader.operator.inputs[index], order)


def _window_attributes(reader: Reader, kernel_shape: Sequence[int]) -> dict[str, Any]:
    letters = "DHW"[-len(kernel_shape) :]
    strides = [reader.option(f"stride{letter}") for letter in letters]
    dilations = [reader.option(f"dilation{letter}Factor", 1) for letter in letters]
    if min(*kernel_shape, *strides, *dilations) < 1 or reader.option("padding") not in (SAME, VALID):
        raise ValueError("its window is impossible")

    pads_before = []
    pads_after = []
    for size, kernel_size, stride, dilation in zip(reader.shape()[1:-1], kernel_shape, strides, dilations, strict=True):
        dilated_size = (kernel_size - 1) * dilation + 1
        total = _total_padding(reader, size, dilated_size, stride)
        pads_before.append(total // 2)
        pads_after.append(total - total // 2)
    pads = pads_before + pads_after
    return {"kernel_shape": list(kernel_shape), "strides": strides, "pads": pads, "dilations": dilations}


def _total_padding(reader: Reader, size: int, window_size: int, stride: int) -> int:
    """The padding of one axis, on both of its sides together."""
    last_start = (size - 1) // stride * stride
    if reader.option("padding") != SAME:
        return 0
    return max(last_start + window_size - size, 0)


def _optional_bias(reader: Reader, index: int, output_channels: int) -> list[ir.Value]:
    """The bias alone in a list, or an empty list if the layer has none."""
    if not reader.operator.has_input(index):
        return []
    bias = reader.operand(index)
    if dims(bias) != (output_channels,):
        raise ValueError("its bias does not fit its weights")
    return [bias]
