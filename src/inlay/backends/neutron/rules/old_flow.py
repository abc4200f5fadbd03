"""The Neutron converter before 3.1.2, as ExecuTorch checked for it in April 2026."""

import math

import onnx_ir as ir

from inlay.backends.neutron.rules.both_flows import SHARED, channels, neutron_operator, scales
from inlay.backends.neutron.spec import Neutron
from inlay.graph.layout import held_shape, is_fully_connected, order_of, real_transposes
from inlay.graph.operators import clamp_limits, pad_amounts, windows
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, axis_of, dims, operand, operands, rank, reduced_axes, results
from inlay.results import Precision
from inlay.targets.rule import Rule, rule
from inlay.targets.seen import pad_numbers, resize_numbers, shapes, window_numbers

_FILL = "give the layer before it that many channels"


def _unaligned(sizes: list[int], target: Neutron) -> str | None:
    odd = [size for size in sizes if size % target.num_macs]
    return f"it has {odd[0]}, and num_macs is {target.num_macs}" if odd else None


@rule("Conv ConvTranspose MaxPool", "The batch must be 1.", "build it with a batch of 1")
def single_batch(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return None if dims(operand(node))[0] == 1 else f"it is {dims(operand(node))[0]}"


@rule(
    "ConvTranspose GlobalAveragePool MaxPool PRelu ReduceMean Resize",
    "The channels must be a multiple of num_macs.",
    _FILL,
    repair="pad_channels",
)
def channels_fill_macs(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return _unaligned(
        [channels(operand(node)), *[channels(node.outputs[0])] * (node.op_type == "ConvTranspose")], target
    )


@rule("Clip Relu", "With no NPU operator beside it, its channels must be a multiple of num_macs.", _FILL)
def lone_clamp(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    neighbours = (operand(node).producer(), *node.outputs[0].consumers())
    is_alone = all(each is None or neutron_operator.test(each, target, precision) for each in neighbours)
    return _unaligned([channels(operand(node))], target) if is_alone else None


@rule("Clip", "The limits must be 0 and 6, -1 and 1, 0 and 1, or only 0.", "scale it to those")
def clip_limits(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    limits = clamp_limits(node)
    return None if limits in ((0, 6), (-1, 1), (0, 1), (0, math.inf)) else f"they are {limits}"


@rule(
    "ConvTranspose",
    "It must work along the width alone, with an even kernel, and an even stride that equals it or, for one row, half.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def transposed_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    down, across = windows(node)
    strides = (across.kernel, across.kernel // 2) if down.output == 1 else (across.kernel,)
    is_flat = (down.kernel, down.stride, down.before, down.after) == (1, 1, 0, 0)
    is_even = not across.kernel % 2 and not across.stride % 2
    return None if is_flat and is_even and across.stride in strides else window_numbers(node)


@rule("MatMul", "Every side of a product of two activations must be a multiple of num_macs.", "pad the matrices")
def matrix_sides(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    sides = [size for value in operands(node) for size in dims(value)[-2:]]
    return None if is_fully_connected(node) else _unaligned(sides, target)


@rule("Add Mul Sub", "There is no broadcasting.", "expand the smaller operand", repair="expand_constant")
def equal_shapes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return None if dims(operand(node)) == dims(operand(node, 1)) else shapes(node)


@rule("Mul", "Some axis must be a multiple of 8, unless all are 1.", _FILL, repair="pad_channels")
def mul_alignment(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = dims(node.outputs[0])
    return None if set(shape) <= {1} or any(not size % 8 for size in shape) else f"the result is {spelled(shape)}"


@rule("MaxPool", "The stride in height must be 1 or 2, and a pad no more than the kernel.", "use two pools")
def max_pool_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    axes = windows(node)
    is_taken = axes[0].stride <= 2 and all(max(axis.before, axis.after) <= axis.kernel for axis in axes)
    return None if is_taken else window_numbers(node)


@rule(
    "ReduceMean",
    "It must be over the height and width of an image, and keep them as axes.",
    "keep the axes",
    repair="keep_axes",
)
def mean_axes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    x = operand(node)
    is_spatial = rank(x) == 4 and reduced_axes(node) == sorted(order_of(x)[1:3])
    keeps = attribute(node, "keepdims", 1)
    return (
        None
        if is_spatial and keeps
        else f"it is over axes {reduced_axes(node)} of {spelled(dims(x))}, with keepdims {keeps}"
    )


@rule("Concat", "It cannot join along the batch.", "join along another axis")
def concat_axis(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return shapes(node) if axis_of(node, 0) == 0 else None


@rule(
    "Concat",
    "Every part's channels must be a multiple of num_macs, unless equal shapes join on them.",
    _FILL,
    repair="pad_channels",
)
def concat_channels(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    order = order_of(node.outputs[0])
    parts = operands(node)
    is_waived = axis_of(node, 0) == order[-1] and len(set(map(dims, parts))) == 1
    return None if is_waived else _unaligned([dims(value)[order[-1]] for value in parts], target)


@rule("Pad", "Padding must be constant, and not on the channels.", "pad the weights of the layer before it")
def pad_axes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    on_channels = any((pad_amounts(node) or [(0, 0)])[order_of(node.outputs[0])[-1]])
    return pad_numbers(node) if on_channels or attribute(node, "mode", "constant") != "constant" else None


@rule("Softmax", "It needs 2 axes or more, and its classes must be a multiple of num_macs.", "leave it to the CPU")
def softmax_classes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = dims(operand(node))
    return shapes(node) if len(shape) < 2 else _unaligned([shape[axis_of(node, -1)]], target)


@rule(
    "Softmax",
    "It needs under 16,384 / num_pipes classes, and at most 4,096 rows and 65,536 * num_macs elements.",
    "leave it to the CPU",
)
def softmax_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    size = math.prod(dims(operand(node)))
    classes = dims(operand(node))[axis_of(node, -1)]
    is_taken = classes < 16384 / target.num_pipes and size // classes <= 4096 and size <= 65536 * target.num_macs
    spec = f"num_pipes is {target.num_pipes} and num_macs {target.num_macs}"
    return None if is_taken else f"it has {size // classes:,} rows of {classes:,}; {spec}"


@rule(
    (),
    "Data can be transposed only between channels first and last, at batch 1, with the channels and the area "
    "(and to channels last, the width) multiples of num_macs.",
    "keep the channels last throughout",
)
def transposes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    for shape, order in real_transposes(node):
        if order == (0, 3, 1, 2):
            is_taken = not _unaligned([shape[3], shape[1] * shape[2]], target)
        else:
            is_taken = order == (0, 2, 3, 1) and not _unaligned([shape[1], shape[3]], target)
        if not is_taken or shape[0] != 1:
            return f"{spelled(shape)} must go to the order {spelled(order)}, and num_macs is {target.num_macs}"
    return None


@rule(
    "Slice Split",
    "What is cut, and each piece, must be a multiple of num_macs, along the channels.",
    "cut the weights instead",
)
def slice_alignment(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    x = operand(node)
    order = order_of(operand(node))
    for piece in results(node):
        for axis in (axis for axis in range(rank(x)) if dims(piece)[axis] != dims(x)[axis]):
            # Along another axis, the converter transposes that one to the end.
            others = [] if axis == order[-1] else [channels(x), math.prod(held_shape(x)[1:-1])]
            if seen := _unaligned([dims(x)[axis], dims(piece)[axis], *others], target):
                return seen
    return None


@rule("Resize", "Both axes must grow 2 times, or both 4.", "resize in steps")
def resize_factors(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return None if scales(node) in ([2, 2], [4, 4]) else resize_numbers(node)


@rule("PRelu", "It needs an image of 4,096 pixels at most.", "use Relu and Mul", repair="activations")
def prelu_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = held_shape(operand(node))
    return None if len(shape) == 4 and shape[1] * shape[2] <= 4096 else shapes(node)


RULES = [*SHARED, *(each for each in list(globals().values()) if isinstance(each, Rule) and each not in SHARED)]
