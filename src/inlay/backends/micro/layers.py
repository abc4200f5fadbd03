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

_LEAST_PRODUCT = 2**-30  # of a step of the output; TFLite's multipliers end there
_WIDE_BIAS_ROOM = 2**8  # An Ethos-U holds 40 bits of an int64 bias.


def is_layer(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "ConvTranspose") or is_fully_connected(node)


def output_axis(node: ir.Node) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1


def kept_weight(node: ir.Node) -> QuantizedWeight | None:
    """The model's own integers, if TFLite can hold them."""
    given: QuantizedWeight | None = operand(node, 1).meta.get(GIVEN_WEIGHT)
    if given is None or given.axis not in (None, output_axis(node)) or given.integers.dtype not in (np.int8, np.uint8):
        return None
    centre = 128 if given.integers.dtype == np.uint8 else 0
    if (given.zero_point != centre).any() or not given.scale.all():
        return None
    return QuantizedWeight.symmetric(
        (given.integers.astype(np.int16) - centre).astype(np.int8), given.scale, given.axis
    )


def round_layer(
    node: ir.Node, input_scale: float, output_scale: float, bits: int
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """The layer's weights and bias. There is a scale for each channel, but a fully connected layer of 8 bits has one in
    all, as Neutron and older firmware need."""
    array = weights(node.inputs[1])
    axis = output_axis(node)
    bias = constant(optional(node, 2))
    bias = np.broadcast_to(np.float32(0) if bias is None else bias.ravel(), array.shape[axis])
    if not (np.isfinite(array).all() and np.isfinite(bias).all()):
        raise InputError(f'a weight of node "{origin(node)}" is infinite.', "export the model from sound weights")
    weight = kept_weight(node)
    if weight is None:
        for_bias = least_scale_for_bias(bias, input_scale) / (_WIDE_BIAS_ROOM if bits == 16 else 1)
        least = np.maximum(for_bias, _LEAST_PRODUCT * output_scale / input_scale)
        if given := operand(node, 1).meta.get(GIVEN_WEIGHT):
            # In its own steps, each channel that fits in symmetric int8 keeps its very values.
            is_by_output = given.axis in (None, axis) and given.scale.ndim < 2
            least = np.maximum(least, given.scale) if is_by_output else least
        weight = round_weight(array, None if is_fully_connected(node) and bits == 8 else axis, least)
        if bits == 16:  # The weights' rounding is then nearly all of the error.
            weight, bias = compensated_weight(operand(node, 1), weight), corrected_bias(node, bias)
    return weight, _bias(node, bias, np.float32(input_scale) * weight.scale, "int64" if bits == 16 else "int32")


def _bias(node: ir.Node, bias: Floats, scale: Floats, dtype: str) -> QuantizedWeight:
    """The model's own integers, if they are in steps of `scale`, and else the bias rounded to that."""
    value = optional(node, 2)
    given: QuantizedWeight | None = None if value is None else value.meta.get(GIVEN_WEIGHT)
    if given and given.integers.size == bias.size and np.allclose(given.scale, scale, rtol=1e-4, atol=0):
        integers = given.integers.ravel() - given.zero_point.astype(np.int32)
    elif dtype == "int32":
        return round_bias(bias, scale)
    else:
        integers = np.rint(bias / scale.astype(np.float64))
    return QuantizedWeight.symmetric(integers.astype(dtype), scale, 0 if scale.ndim else None)
