"""A file that came quantized goes to the compiler with its own operators. What little is changed here is exact."""

from collections import Counter
from dataclasses import replace

import numpy as np

from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.read import is_translated
from inlay.tflite.state import is_quantizable_layer
from inlay.tflite.vocabulary import BINARY, LAYERS, LONGEST_PADDED_STRIDE, SAME, VALID


def has_integers(file: Flatbuffer) -> bool:
    """Whether any of its activations is quantized."""
    for operator in file.operators:
        for tensor in operator.activations:
            if tensor.scale is not None:
                return True
    return False


def is_quantized_throughout(file: Flatbuffer) -> bool:
    """Whether it computes in integers, but for operators that Inlay could not quantize either."""
    if not has_integers(file):
        return False
    # What follows a choice decodes the answer. It is little work, and rounding it anew would change the choices.
    decoded: set[Tensor] = set()
    for operator in file.operators:
        follows_a_choice = operator.code in ("ARG_MAX", "ARG_MIN") or not decoded.isdisjoint(operator.given_inputs)
        if follows_a_choice and operator.code not in LAYERS:
            decoded.update(operator.outputs)
        elif _could_be_quantized(operator):
            return False
    return True


def _could_be_quantized(operator: Operator) -> bool:
    gives_floats = any(tensor.dtype == "float32" for tensor in operator.outputs)
    if not gives_floats or operator.code in ("CAST", "DEQUANTIZE"):
        return False
    return is_translated(operator) or is_quantizable_layer(operator)


def layer_types(file: Flatbuffer) -> set[str]:
    """The types in which its convolutions and fully connected layers give their results."""
    types = set()
    for operator in file.operators:
        if operator.code in LAYERS:
            for tensor in operator.outputs:
                types.add(tensor.dtype)
    return types


def for_the_compiler(file: Flatbuffer) -> Flatbuffer:
    file = _with_int8_edges(_without_casts_of_bytes(file))
    operators = []
    for operator in file.operators:
        operators += _with_explicit_padding(_without_scalars(operator))
    return replace(file, operators=operators)


def _without_casts_of_bytes(file: Flatbuffer) -> Flatbuffer:
    """An input of bytes that is cast to float only to be quantized is in steps of 1 already, which the NPU can read."""
    for cast in file.operators:
        if cast.code != "CAST" or len(cast.activations) != 2:
            continue
        photo, real = cast.activations
        is_plain_bytes = photo in file.inputs and photo.dtype == "uint8" and photo.scale is None
        readers = [operator for operator in file.operators if {photo, real}.intersection(operator.given_inputs)]
        readers.remove(cast)
        is_only_quantized = all(operator.code == "QUANTIZE" and photo not in operator.inputs for operator in readers)
        if is_plain_bytes and is_only_quantized and {photo, real}.isdisjoint(file.outputs):
            in_steps = Tensor.encoded(photo.name, photo.shape, (np.float32(1), np.uint8(0)))
            inputs = [in_steps if tensor is photo else tensor for tensor in file.inputs]
            operators = [operator.substituted({real: in_steps}) for operator in file.operators if operator is not cast]
            return _without_casts_of_bytes(replace(file, inputs=inputs, operators=operators))
    return file


def _with_int8_edges(file: Flatbuffer) -> Flatbuffer:
    """Take out the operators that only turn a float input into integers, or those into a float or uint8 output.

    A uint8 input stays, as that is what a camera gives.
    """
    reads: Counter[Tensor] = Counter()
    for operator in file.operators:
        reads.update(operator.given_inputs)

    replacements: dict[Tensor, Tensor] = {}
    kept = []
    for operator in file.operators:
        if converted := _converted_edge(operator, file, reads):
            outer, inner = converted
            if inner not in replacements and _holds_the_same(outer, inner):
                edge = replace(inner, name=outer.name)
                replacements[outer] = edge
                replacements[inner] = edge
                continue
        kept.append(operator)

    inputs = [replacements.get(tensor, tensor) for tensor in file.inputs]
    outputs = [replacements.get(tensor, tensor) for tensor in file.outputs]
    operators = [operator.substituted(replacements) for operator in kept]
    return replace(file, inputs=inputs, outputs=outputs, operators=operators)


def _converted_edge(operator: Operator, file: Flatbuffer, reads: Counter[Tensor]) -> tuple[Tensor, Tensor] | None:
    """The input or output of the file that only this operator converts, and the tensor on the operator's other side."""
    if operator.code not in ("QUANTIZE", "DEQUANTIZE") or len(operator.activations) != 2:
        return None
    x, result = operator.activations
    if x in file.inputs and x.dtype != "uint8" and reads[x] == 1 and result not in file.outputs:
        return x, result
    if result in file.outputs and reads[result] == 0 and x not in file.inputs and x not in file.outputs:
        return result, x
    return None


def _holds_the_same(outer: Tensor, inner: Tensor) -> bool:
    """Whether the inner tensor can take the outer one's place, and lose nothing that the file computes with."""
    if inner.encoding is None:
        return False
    if outer.encoding is None:
        return outer.dtype == "float32"
    if outer.dtype != "uint8" or inner.dtype != "int8":
        return False
    outer_scale, outer_zero_point = outer.encoding
    inner_scale, inner_zero_point = inner.encoding
    return bool(outer_scale == inner_scale and int(outer_zero_point) - 128 == inner_zero_point)


def _without_scalars(operator: Operator) -> Operator:
    """Vela leaves an operator to the CPU if a tensor of it has no axes."""
    if operator.code not in BINARY.values() or not all(tensor.shape for tensor in operator.outputs):
        return operator
    vectors = {}
    for tensor in operator.given_inputs:
        if not tensor.shape and tensor.data is not None:
            vectors[tensor] = replace(tensor, name=f"{operator.label}/scalar", shape=(1,), data=tensor.data.reshape(1))
    return operator.substituted(vectors)


def _with_explicit_padding(operator: Operator) -> list[Operator]:
    """Vela takes a convolution with long strides only if its padding is an operator of its own."""
    options = operator.options
    if operator.code != "CONV_2D" or options.get("padding") != SAME or not is_translated(operator):
        return [operator]
    x, weights = operator.inputs[:2]
    has_long_stride = max(options["strideH"], options["strideW"]) > LONGEST_PADDED_STRIDE
    if x is None or weights is None or x.encoding is None or not has_long_stride:
        return [operator]

    amounts = np.zeros((4, 2), np.int32)
    for axis, letter in ((1, "H"), (2, "W")):
        dilated_size = (weights.shape[axis] - 1) * options[f"dilation{letter}Factor"] + 1
        last_start = (operator.outputs[0].shape[axis] - 1) * options[f"stride{letter}"]
        total = max(last_start + dilated_size - x.shape[axis], 0)
        amounts[axis] = total // 2, total - total // 2
    convolution = replace(operator, options=options | {"padding": VALID})
    if not amounts.any():
        return [convolution]

    padded_shape = x.shape + amounts.sum(axis=1)
    padded = replace(x, name=f"{operator.label}/padded", shape=tuple(padded_shape.tolist()))
    padding = Tensor.constant(f"{operator.label}/padding", amounts)
    pad = Operator("PAD", [x, padding], [padded], "PadOptions", version=2, origin=operator.origin)
    return [pad, convolution.substituted({x: padded})]
