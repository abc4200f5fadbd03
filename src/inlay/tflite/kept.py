"""A file that came quantized goes to the compiler with its own operators. What little is changed here is exact."""

from dataclasses import replace

import numpy as np

from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.read import is_translated
from inlay.tflite.state import is_quantizable_layer
from inlay.tflite.vocabulary import BINARY, LAYERS, LONGEST_PADDED_STRIDE, SAME, VALID


def has_integers(file: Flatbuffer) -> bool:
    """Whether any of its activations is quantized."""
    return any(tensor.scale is not None for operator in file.operators for tensor in operator.activations)


def is_quantized_throughout(file: Flatbuffer) -> bool:
    """Whether it computes in integers, but for operators that Inlay could not quantize either."""

    def could_be_quantized(operator: Operator) -> bool:
        is_float = operator.code != "DEQUANTIZE" and any(tensor.dtype == "float32" for tensor in operator.outputs)
        return is_float and (is_translated(operator) or is_quantizable_layer(operator))

    return has_integers(file) and not any(map(could_be_quantized, file.operators))


def layer_types(file: Flatbuffer) -> set[str]:
    """The types in which its convolutions and fully connected layers give their results."""
    return {tensor.dtype for operator in file.operators if operator.code in LAYERS for tensor in operator.outputs}


def for_the_compiler(file: Flatbuffer) -> Flatbuffer:
    file = _with_int8_edges(file)
    operators = [each for operator in file.operators for each in _with_explicit_padding(_without_scalars(operator))]
    return replace(file, operators=operators)


def _with_int8_edges(file: Flatbuffer) -> Flatbuffer:
    """Take out the operators that only turn a float or uint8 input into integers, or those into such an output."""
    edges: dict[Tensor, Tensor] = {}
    kept = []
    readers = [tensor for operator in file.operators for tensor in operator.inputs]
    for operator in file.operators:
        if operator.code in ("QUANTIZE", "DEQUANTIZE") and len(operator.activations) == 2:
            x, result = operator.activations
            is_input = x in file.inputs and readers.count(x) == 1 and result not in file.outputs
            is_output = result in file.outputs and result not in readers and x not in (*file.inputs, *file.outputs)
            outer, inner = (x, result) if is_input else (result, x)
            if (is_input or is_output) and inner not in edges and _holds_the_same(outer, inner):
                edges[outer] = edges[inner] = replace(inner, name=outer.name)
                continue
        kept.append(operator)
    inputs, outputs = ([edges.get(tensor, tensor) for tensor in side] for side in (file.inputs, file.outputs))
    return replace(file, inputs=inputs, outputs=outputs, operators=[each.substituted(edges) for each in kept])


def _holds_the_same(outer: Tensor, inner: Tensor) -> bool:
    if outer.encoding is None or inner.encoding is None:
        return outer.dtype == "float32" and inner.encoding is not None
    (scale, zero_point), (inner_scale, inner_zero_point) = outer.encoding, inner.encoding
    is_shifted = scale == inner_scale and int(zero_point) - 128 == inner_zero_point
    return (outer.dtype, inner.dtype) == ("uint8", "int8") and is_shifted


def _without_scalars(operator: Operator) -> Operator:
    """Vela leaves an operator to the CPU if a tensor of it has no axes."""
    if operator.code not in BINARY.values() or not all(tensor.shape for tensor in operator.outputs):
        return operator
    scalars = (tensor for tensor in operator.inputs if tensor and not tensor.shape)
    return operator.substituted(
        {
            each: replace(each, name=f"{operator.label}/scalar", shape=(1,), data=each.data.reshape(1))
            for each in scalars
            if each.data is not None
        }
    )


def _with_explicit_padding(operator: Operator) -> list[Operator]:
    """Vela takes a convolution with long strides only if its padding is an operator of its own."""
    options = operator.options
    if operator.code != "CONV_2D" or options.get("padding") != SAME or not is_translated(operator):
        return [operator]
    x, weights = operator.inputs[:2]
    is_long = max(options["strideH"], options["strideW"]) > LONGEST_PADDED_STRIDE
    if not x or not weights or not x.encoding or not is_long:
        return [operator]
    amounts = np.zeros((4, 2), np.int32)
    for axis, side in ((1, "H"), (2, "W")):
        reach = (weights.shape[axis] - 1) * options[f"dilation{side}Factor"] + 1
        total = max((operator.outputs[0].shape[axis] - 1) * options[f"stride{side}"] + reach - x.shape[axis], 0)
        amounts[axis] = total // 2, total - total // 2
    unpadded = replace(operator, options=options | {"padding": VALID})
    if not amounts.any():
        return [unpadded]
    padded = replace(x, name=f"{operator.label}/padded", shape=tuple((x.shape + amounts.sum(axis=1)).tolist()))
    inputs: list[Tensor | None] = [x, Tensor.constant(f"{operator.label}/padding", amounts)]
    return [
        Operator("PAD", inputs, [padded], "PadOptions", version=2, origin=operator.origin),
        unpadded.substituted({x: padded}),
    ]
