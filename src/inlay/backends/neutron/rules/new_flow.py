"""The Neutron converter from 3.1.2. These are ExecuTorch's published checks; the converter may accept more."""

import math

import onnx_ir as ir

from inlay.backends.neutron.rules.both_flows import SHARED, scales
from inlay.backends.neutron.spec import Neutron
from inlay.graph.layout import is_fully_connected
from inlay.graph.operators import MOVES_DATA, windows
from inlay.graph.values import GIVEN_ZERO_POINT, axis_of, dims, made_by, operand, operands
from inlay.results import Precision
from inlay.targets.rule import Rule, rule
from inlay.targets.seen import resize_numbers, shapes, window_numbers

_LONGEST = 4096
_MOST_TAPS = 65535


@rule("Conv AveragePool", f"Kernels, strides and dilations may be {_LONGEST} at most.", "use two smaller ones")
def window_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return window_numbers(node) if any(max(a.kernel, a.stride, a.dilation) > _LONGEST for a in windows(node)) else None


@rule("MaxPool", f"Strides may be {_LONGEST} at most.", "use two pools")
def pool_stride(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return window_numbers(node) if any(axis.stride > _LONGEST for axis in windows(node)) else None


@rule(
    "Conv ConvTranspose",
    f"The kernel's area times the input channels, rounded up to num_macs, may be {_MOST_TAPS:,} at most.",
    "split its input channels",
    repair="split_inputs",
)
def taps(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    count = dims(operand(node))[1]
    area = math.prod(axis.kernel for axis in windows(node))
    total = area * -(-count // target.num_macs) * target.num_macs
    return (
        f"{area} taps on {count} channels make {total:,}, with num_macs {target.num_macs}"
        if total > _MOST_TAPS
        else None
    )


@rule(
    "ConvTranspose",
    f"A stride may be 2 and the kernel at most, and a pad less than the kernel, of up to {_LONGEST}.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def transposed_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    is_taken = all(
        a.stride <= min(2, a.kernel) and max(a.before, a.after) < a.kernel <= _LONGEST for a in windows(node)
    )
    return None if is_taken else window_numbers(node)


@rule(
    "Add Max Min Mul PRelu Sub",
    "One operand must have as many elements as the result.",
    "expand one",
    repair="expand_constant",
)
def one_whole_operand(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    is_taken = math.prod(dims(node.outputs[0])) in (math.prod(dims(value)) for value in operands(node))
    return None if is_taken else shapes(node)


@rule(
    "Softmax",
    "It may have 2,040 classes, 4,096 rows and 524,288 elements at most.",
    "leave it to the CPU, or split its rows",
)
def softmax_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    size = math.prod(dims(operand(node)))
    classes = dims(operand(node))[axis_of(node, -1)]
    is_taken = classes <= 2040 and size // classes <= 4096 and size <= 524_288
    return None if is_taken else f"it has {size // classes:,} rows of {classes:,}"


@rule("Resize", "Each axis must grow 1, 2, 4 or 8 times.", "resize in steps", repair="resize")
def resize_factors(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return None if set(scales(node)) <= {1, 2, 4, 8} else resize_numbers(node)


@rule("MatMul", "In a product of two activations, both zero points must be 0.", "build it from the float model")
def centred_sides(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    """The quantizer sees to that, so only a model that came quantized can break it."""
    for value in () if is_fully_connected(node) else operands(node):
        while GIVEN_ZERO_POINT not in value.meta and (maker := made_by(value, *MOVES_DATA)):
            value = operand(maker)
        if zero_point := value.meta.get(GIVEN_ZERO_POINT):
            return f'"{value.name}" has {zero_point}'
    return None


RULES = [*SHARED, *(each for each in list(globals().values()) if isinstance(each, Rule))]
