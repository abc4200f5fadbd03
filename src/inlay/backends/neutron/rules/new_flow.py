"""The Neutron converter from 3.1.2. These are ExecuTorch's published checks; the converter may accept more."""

import math
import sys

import onnx_ir as ir

from inlay.backends.neutron.rules.both_flows import SHARED, scales
from inlay.backends.neutron.spec import Neutron
from inlay.graph.layout import is_fully_connected
from inlay.graph.operators import MOVES_DATA, windows
from inlay.graph.values import GIVEN_ZERO_POINT, axis_of, dims, made_by, operand, operands
from inlay.results import Precision
from inlay.targets.rule import rule, rules_in
from inlay.targets.seen import resize_numbers, shapes, window_numbers

_LONGEST = 4096
_MOST_TAPS = 65535


@rule("Conv AveragePool", f"Kernels, strides and dilations may be {_LONGEST} at most.", "use two smaller ones")
def window_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    for axis in windows(node):
        if max(axis.kernel, axis.stride, axis.dilation) > _LONGEST:
            return window_numbers(node)
    return None


@rule("MaxPool", f"Strides may be {_LONGEST} at most.", "use two pools")
def pool_stride(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if any(axis.stride > _LONGEST for axis in windows(node)):
        return window_numbers(node)
    return None


@rule(
    "Conv ConvTranspose",
    f"The kernel's area times the input channels, rounded up to num_macs, may be {_MOST_TAPS:,} at most.",
    "split its input channels",
    repair="split_inputs",
)
def taps(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    channels = dims(operand(node))[1]
    padded_channels = math.ceil(channels / target.num_macs) * target.num_macs
    area = math.prod(axis.kernel for axis in windows(node))
    total = area * padded_channels
    if total > _MOST_TAPS:
        return f"{area} taps on {channels} channels make {total:,}, with num_macs {target.num_macs}"
    return None


@rule(
    "ConvTranspose",
    f"A stride may be 2 and the kernel at most, and a pad less than the kernel, of up to {_LONGEST}.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def transposed_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    for axis in windows(node):
        stride_fits = axis.stride <= min(2, axis.kernel)
        pads_fit = max(axis.before, axis.after) < axis.kernel
        if not stride_fits or not pads_fit or axis.kernel > _LONGEST:
            return window_numbers(node)
    return None


@rule(
    "Add Max Min Mul PRelu Sub",
    "One operand must have as many elements as the result.",
    "expand one",
    repair="expand_constant",
)
def one_whole_operand(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    result_size = math.prod(dims(node.outputs[0]))
    for value in operands(node):
        if math.prod(dims(value)) == result_size:
            return None
    return shapes(node)


@rule(
    "Softmax",
    "It may have 2,040 classes, 4,096 rows and 524,288 elements at most.",
    "leave it to the CPU, or split its rows",
)
def softmax_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    size = math.prod(dims(operand(node)))
    classes = dims(operand(node))[axis_of(node, -1)]
    rows = size // classes
    if classes > 2040 or rows > 4096 or size > 524_288:
        return f"it has {rows:,} rows of {classes:,}"
    return None


@rule("Resize", "Each axis must grow 1, 2, 4 or 8 times.", "resize in steps", repair="resize")
def resize_factors(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if set(scales(node)) <= {1, 2, 4, 8}:
        return None
    return resize_numbers(node)


@rule("MatMul", "In a product of two activations, both zero points must be 0.", "build it from the float model")
def centred_sides(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    """The quantizer sees to that, so only a model that came quantized can break it."""
    if is_fully_connected(node):
        return None
    for value in operands(node):
        source = _source_of_the_encoding(value)
        if zero_point := source.meta.get(GIVEN_ZERO_POINT):
            return f'"{source.name}" has {zero_point}'
    return None


def _source_of_the_encoding(value: ir.Value) -> ir.Value:
    """Go back through the nodes that only move data, until a value has a zero point from the model."""
    while GIVEN_ZERO_POINT not in value.meta:
        producer = made_by(value, *MOVES_DATA)
        if producer is None:
            break
        value = operand(producer)
    return value


RULES = [*SHARED, *rules_in(sys.modules[__name__])]
