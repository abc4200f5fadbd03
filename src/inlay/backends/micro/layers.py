"""Round a layer's weights and bias as TFLite holds them: symmetric int8, and integers in steps of their products."""

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.layout import is_fully_connected
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import GIVEN_WEIGHT, attribute, constant, operand, optional, origin, weights
from inlay.quantize.compensation import compensated_weight, corrected_bias
from inlay.quantize.rounding import least_scale_for_bias, round_bias, round_weight

# TFLite's multipliers end where one product of an input and a weight is this part of a step of the output.
_LEAST_PRODUCT = 2**-30
# An Ethos-U holds 40 bits of an int64 bias, which is this many times what an int32 holds.
_WIDE_BIAS_ROOM = 2**8


def is_layer(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "ConvTranspose") or is_fully_connected(node)


def output_axis(node: ir.Node) -> int:
    """The axis of the layer's weights that has its output channels."""
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return 0
    return 1


def kept_weight(node: ir.Node) -> QuantizedWeight | None:
    """The model's own integers, if TFLite can hold them."""
    given: QuantizedWeight | None = operand(node, 1).meta.get(GIVEN_WEIGHT)
    if given is None or given.axis not in (None, output_axis(node)) or (given.scale <= 0).any():
        return None
    return given.as_symmetric_int8()


def float_layer(node: ir.Node) -> tuple[QuantizedWeight, QuantizedWeight]:
    """The weights and the bias of a layer that stays in float, as they are, with a scale of 1."""
    array = weights(node.inputs[1])
    bias = _float_bias(node, array.shape[output_axis(node)])
    one = np.ones((), np.float32)
    return QuantizedWeight.symmetric(array, one, None), QuantizedWeight.symmetric(bias, one, None)


def round_layer(
    node: ir.Node, input_scale: float, output_scale: float, bits: int
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """The layer's weights and bias, for activations of that many bits."""
    array = weights(node.inputs[1])
    bias = _float_bias(node, array.shape[output_axis(node)])
    if not np.isfinite(array).all() or not np.isfinite(bias).all():
        raise InputError(f'a weight of node "{origin(node)}" is infinite.', "export the model from sound weights")

    weight = kept_weight(node)
    if weight is None:
        least_scale = _least_weight_scale(node, bias, input_scale, output_scale, bits)
        axis = _scale_axis(node, bits)
        if axis is not None:  # GPTQ has worked with a scale for each channel.
            weight = compensated_weight(operand(node, 1), axis, least_scale)
            bias = corrected_bias(node, bias)
        else:
            weight = round_weight(array, axis, least_scale)
    return weight, _rounded_bias(node, bias, np.float32(input_scale) * weight.scale, bits)


def _float_bias(node: ir.Node, channels: int) -> Floats:
    bias = constant(optional(node, 2))
    if bias is None:
        return np.zeros(channels, np.float32)
    return np.broadcast_to(bias.ravel(), channels)


def _scale_axis(node: ir.Node, bits: int) -> int | None:
    """Each channel has a scale, but a fully connected layer of 8 bits has one, as Neutron and older firmware need."""
    if is_fully_connected(node) and bits == 8:
        return None
    return output_axis(node)


def _least_weight_scale(node: ir.Node, bias: Floats, input_scale: float, output_scale: float, bits: int) -> Floats:
    """For each channel, the finest scale with which its bias and its multiplier can still be held."""
    for_bias = least_scale_for_bias(bias, input_scale)
    if bits == 16:
        for_bias = for_bias / _WIDE_BIAS_ROOM
    least: Floats = np.maximum(for_bias, _LEAST_PRODUCT * output_scale / input_scale)

    given: QuantizedWeight | None = operand(node, 1).meta.get(GIVEN_WEIGHT)
    if given is not None and given.axis in (None, output_axis(node)) and given.scale.ndim < 2:
        # In its own steps, each channel that fits in symmetric int8 keeps its very values.
        least = np.maximum(least, given.scale)
    return least


def _rounded_bias(node: ir.Node, bias: Floats, scale: Floats, bits: int) -> QuantizedWeight:
    """The model's own integers, if they are in steps of `scale`, and else the bias rounded to that."""
    given = _given_bias(node)
    if given and given.integers.size == bias.size and np.allclose(given.scale, scale, rtol=1e-4, atol=0):
        integers = given.integers.ravel() - given.zero_point.astype(np.int32)
    elif bits == 16:
        integers = np.rint(bias / scale.astype(np.float64))
    else:
        return round_bias(bias, scale)
    dtype = np.int64 if bits == 16 else np.int32
    axis = 0 if scale.ndim else None
    return QuantizedWeight.symmetric(integers.astype(dtype), scale, axis)


def _given_bias(node: ir.Node) -> QuantizedWeight | None:
    value = optional(node, 2)
    if value is None:
        return None
    given: QuantizedWeight | None = value.meta.get(GIVEN_WEIGHT)
    return given
