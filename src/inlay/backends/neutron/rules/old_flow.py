"""The Neutron converter before 3.1.2, as ExecuTorch checked for it in April 2026."""

import math
import sys
from collections.abc import Sequence

import onnx_ir as ir

from inlay.backends.neutron.rules import both_flows
from inlay.backends.neutron.rules.both_flows import SHARED, channels, scales
from inlay.backends.neutron.spec import Neutron
from inlay.graph.layout import held_shape, is_fully_connected, order_of, real_transposes
from inlay.graph.operators import clamp_limits, pad_amounts, windows
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, axis_of, dims, operand, operands, rank, reduced_axes, results
from inlay.results import Precision
from inlay.targets.rule import rule, rules_in
from inlay.targets.seen import pad_numbers, resize_numbers, shapes, window_numbers

_FILL = "give the layer before it that many channels"


def _unaligned(sizes: list[int], target: Neutron) -> str | None:
    """What to say of the first of the sizes that is no multiple of num_macs."""
    for size in sizes:
        if size % target.num_macs:
            return f"it has {size}, and num_macs is {target.num_macs}"
    return None


@rule("Conv ConvTranspose MaxPool", "The batch must be 1.", "build it with a batch of 1")
def single_batch(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    batch = dims(operand(node))[0]
    if batch != 1:
        return f"it is {batch}"
    return None


@rule(
    "ConvTranspose GlobalAveragePool MaxPool PRelu ReduceMean Resize",
    "The channels must be a multiple of num_macs.",
    _FILL,
    repair="pad_channels",
)
def channels_fill_macs(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    sizes = [channels(operand(node))]
    if node.op_type == "ConvTranspose":
        sizes.append(channels(node.outputs[0]))
    return _unaligned(sizes, target)


@rule("Clip Relu", "With no NPU operator beside it, its channels must be a multiple of num_macs.", _FILL)
def lone_clamp(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    for neighbour in (operand(node).producer(), *node.outputs[0].consumers()):
        if neighbour is None:
            continue
        is_npu_operator = both_flows.neutron_operator.test(neighbour, target, precision) is None
        if is_npu_operator:
            return None
    return _unaligned([channels(operand(node))], target)


@rule("Clip", "The limits must be 0 and 6, -1 and 1, 0 and 1, or only 0.", "scale it to those")
def clip_limits(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    limits = clamp_limits(node)
    if limits in ((0, 6), (-1, 1), (0, 1), (0, math.inf)):
        return None
    return f"they are {limits}"


@rule(
    "ConvTranspose",
    "It must work along the width alone, with an even kernel, and an even stride that equals it or, for one row, half.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def transposed_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    down, across = windows(node)
    allowed_strides = [across.kernel]
    if down.output == 1:
        allowed_strides.append(across.kernel // 2)
    is_flat = down.kernel == 1 and down.stride == 1 and down.before == 0 and down.after == 0
    is_even = across.kernel % 2 == 0 and across.stride % 2 == 0
    if is_flat and is_even and across.stride in allowed_strides:
        return None
    return window_numbers(node)


@rule("MatMul", "Every side of a product of two activations must be a multiple of num_macs.", "pad the matrices")
def matrix_sides(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if is_fully_connected(node):
        return None
    left, right = operands(node)
    return _unaligned([*dims(left)[-2:], *dims(right)[-2:]], target)


@rule("Add Mul Sub", "There is no broadcasting.", "expand the smaller operand", repair="expand_constant")
def equal_shapes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if dims(operand(node)) == dims(operand(node, 1)):
        return None
    return shapes(node)


@rule("Mul", "Some axis must be a multiple of 8, unless all are 1.", _FILL, repair="pad_channels")
def mul_alignment(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = dims(node.outputs[0])
    if set(shape) <= {1} or any(size % 8 == 0 for size in shape):
        return None
    return f"the result is {spelled(shape)}"


@rule("MaxPool", "The stride in height must be 1 or 2, and a pad no more than the kernel.", "use two pools")
def max_pool_window(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    axes = windows(node)
    is_taken = axes[0].stride <= 2 and all(max(axis.before, axis.after) <= axis.kernel for axis in axes)
    if is_taken:
        return None
    return window_numbers(node)


@rule(
    "ReduceMean",
    "It must be over the height and width of an image, and keep them as axes.",
    "keep the axes",
    repair="keep_axes",
)
def mean_axes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    x = operand(node)
    axes = reduced_axes(node)
    is_spatial = rank(x) == 4 and axes == sorted(order_of(x)[1:3])
    keepdims = attribute(node, "keepdims", 1)
    if is_spatial and keepdims:
        return None
    return f"it is over axes {axes} of {spelled(dims(x))}, with keepdims {keepdims}"


@rule("Concat", "It cannot join along the batch.", "join along another axis")
def concat_axis(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if axis_of(node, 0) == 0:
        return shapes(node)
    return None


@rule(
    "Concat",
    "Every part's channels must be a multiple of num_macs, unless equal shapes join on them.",
    _FILL,
    repair="pad_channels",
)
def concat_channels(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    channel_axis = order_of(node.outputs[0])[-1]
    part_shapes = [dims(value) for value in operands(node)]
    if axis_of(node, 0) == channel_axis and len(set(part_shapes)) == 1:
        return None
    return _unaligned([shape[channel_axis] for shape in part_shapes], target)


@rule("Pad", "Padding must be constant, and not on the channels.", "pad the weights of the layer before it")
def pad_axes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    amounts = pad_amounts(node) or [(0, 0)]
    channel_axis = order_of(node.outputs[0])[-1]
    if any(amounts[channel_axis]) or attribute(node, "mode", "constant") != "constant":
        return pad_numbers(node)
    return None


@rule("Softmax", "It needs 2 axes or more, and its classes must be a multiple of num_macs.", "leave it to the CPU")
def softmax_classes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = dims(operand(node))
    if len(shape) < 2:
        return shapes(node)
    return _unaligned([shape[axis_of(node, -1)]], target)


@rule(
    "Softmax",
    "It needs under 16,384 / num_pipes classes, and at most 4,096 rows and 65,536 * num_macs elements.",
    "leave it to the CPU",
)
def softmax_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    size = math.prod(dims(operand(node)))
    classes = dims(operand(node))[axis_of(node, -1)]
    rows = size // classes
    if classes < 16384 / target.num_pipes and rows <= 4096 and size <= 65536 * target.num_macs:
        return None
    return f"it has {rows:,} rows of {classes:,}; num_pipes is {target.num_pipes} and num_macs {target.num_macs}"


@rule(
    (),
    "Data can be transposed only between channels first and last, at batch 1, with the channels and the area "
    "(and to channels last, the width) multiples of num_macs.",
    "keep the channels last throughout",
)
def transposes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    for shape, order in real_transposes(node):
        if not _can_transpose(shape, order, target):
            return f"{spelled(shape)} must go to the order {spelled(order)}, and num_macs is {target.num_macs}"
    return None


def _can_transpose(shape: Sequence[int], order: Sequence[int], target: Neutron) -> bool:
    if order == (0, 3, 1, 2):
        batch, height, width, depth = shape
        must_be_aligned = [depth, height * width]
    elif order == (0, 2, 3, 1):
        batch, depth, _, width = shape
        must_be_aligned = [depth, width]
    else:
        return False
    return batch == 1 and _unaligned(must_be_aligned, target) is None


@rule(
    "Slice Split",
    "What is cut, and each piece, must be a multiple of num_macs, along the channels.",
    "cut the weights instead",
)
def slice_alignment(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    x = operand(node)
    order = order_of(x)
    for piece in results(node):
        for axis in range(rank(x)):
            if dims(piece)[axis] == dims(x)[axis]:
                continue
            sizes = [dims(x)[axis], dims(piece)[axis]]
            if axis != order[-1]:  # Along another axis than the channels, the converter transposes that one to the end.
                area = math.prod(held_shape(x)[1:-1])
                sizes += [channels(x), area]
            if seen := _unaligned(sizes, target):
                return seen
    return None


@rule("Resize", "Both axes must grow 2 times, or both 4.", "resize in steps")
def resize_factors(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if scales(node) in ([2, 2], [4, 4]):
        return None
    return resize_numbers(node)


@rule("PRelu", "It needs an image of 4,096 pixels at most.", "use Relu and Mul", repair="activations")
def prelu_size(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    shape = held_shape(operand(node))
    if len(shape) == 4 and shape[1] * shape[2] <= 4096:
        return None
    return shapes(node)


RULES = [*SHARED, *rules_in(sys.modules[__name__])]
