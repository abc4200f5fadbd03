"""What Vela puts on an Ethos-U. A differential test holds these to it, and in a build it has the last word."""

import math

import onnx_ir as ir

from inlay.backends.ethos_u.spec import EthosU
from inlay.backends.micro.rules import no_blocks  # noqa: F401  # `rules_in` finds it here.
from inlay.graph.layout import held_shape, order_of, read_order
from inlay.graph.operators import RESHAPES, is_depthwise, slice_spans, windows
from inlay.graph.resize import resize_axes, resize_modes, tensorflow_recipe
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, axis_of, dims, operand, rank, reduced_axes
from inlay.results import Precision
from inlay.targets.gates import IN_OTHERS
from inlay.targets.rule import rule
from inlay.targets.seen import is_dilated, resize_numbers, window_numbers
from inlay.tflite.objects import Operator
from inlay.tflite.state import READS_AND_ASSIGNMENTS, is_plain_lstm

# All of these but Div are written as a Gather from a table, and only the U85 gathers.
_ONLY_ON_U85 = {"Ceil", "Cos", "Div", "Floor", "Round", "Sin", "Sqrt"}
# These can be written in int16 for both Vela and LiteRT. Any other node keeps 8 bits in a 16-bit model.
WITH_16_BITS = RESHAPES | {
    *("Abs", "Add", "AveragePool", "Clip", "Concat", "Conv", "ConvTranspose", "Exp", "Gemm", "GlobalAveragePool"),
    *("GlobalMaxPool", "LeakyRelu", "Log", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Pad", "Pow", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Resize", "Sigmoid", "Slice", "Softmax", "Split", "Sub", "Tanh"),
    *("HardSwish", "Transpose"),
}


def takes_untouched(operator: Operator, target: EthosU) -> bool:
    """Whether the NPU runs an operator that is passed through. A plain LSTM is quantized, if it is not yet."""
    return is_plain_lstm(operator) or (operator.code in READS_AND_ASSIGNMENTS and not _is_u55_or_u65(target))


def _is_u55_or_u65(target: EthosU) -> bool:
    return target.core != "u85"


def _longest_stride(node: ir.Node) -> int:
    return max(axis.stride for axis in windows(node))


@rule(_ONLY_ON_U85, "This Ethos-U has no such operator.", IN_OTHERS)
def ethos_operator(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    if _is_u55_or_u65(target):
        return f"it is {node.op_type}, and the core is {target.core}"
    return None


@rule(
    "Conv",
    "On U55 and U65, a stride above 3 needs no dilation, and no depthwise kernel.",
    "use two smaller strides",
    repair="dilation",
)
def long_stride(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    if not _is_u55_or_u65(target) or _longest_stride(node) <= 3:
        return None
    if is_dilated(node) or (is_depthwise(node) and attribute(node, "group", 1) > 1):
        return window_numbers(node)
    return None


@rule(
    "ConvTranspose",
    "On U55 and U65, strides must be both 1 or both 2, but for a single row or column, and within the kernel.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def transposed_stride(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    if not _is_u55_or_u65(target):
        return None
    strides = set()
    for axis in windows(node):
        if axis.stride > axis.kernel:
            return window_numbers(node)
        is_single = axis.size == 1 and axis.kernel == 1
        if not is_single:
            strides.add(axis.stride)
    if strides not in (set(), {1}, {2}):
        return window_numbers(node)
    return None


@rule(
    "AveragePool",
    "A kernel may be 8 by 8 with padding, and else 256 high and 65,536 in all.",
    "use a depthwise Conv",
    repair="average_pool",
)
def average_window(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    axes = windows(node)
    # Padding that counts in the mean is written as an operator of its own.
    pads_itself = any(axis.is_padded for axis in axes) and not attribute(node, "count_include_pad", 0)
    if not pads_itself:
        return max_window.test(node, target, precision)
    if max(axis.kernel for axis in axes) > 8:
        return window_numbers(node)
    if _is_u55_or_u65(target) and _longest_stride(node) > 3:
        return window_numbers(node)
    return None


@rule("MaxPool", "A kernel may be 256 high and 65,536 in all.", "use two pools")
def max_window(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    down, across = windows(node)
    if down.kernel > 256 or down.kernel * across.kernel > 65536:
        return window_numbers(node)
    return None


@rule(
    "GlobalAveragePool ReduceMean",
    "The batch must be 1, an axis under 4,096, and for the channels some axis 1.",
    "use ReduceSum and Mul",
)
def mean_axes(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    x = operand(node)
    if node.op_type == "ReduceMean":
        axes = reduced_axes(node)
    else:
        axes = list(range(2, rank(x)))
    # Vela sees every tensor with four axes: batch, height, width and channels.
    order = read_order(node, x)
    added_axes = 4 - rank(x)
    shape = [1] * added_axes + held_shape(x, order)
    positions = [order.index(axis) + added_axes for axis in axes or ()]

    axes_fit = all(shape[position] < 4096 for position in positions)
    channels_fit = 3 not in positions or 1 in shape[1:]
    if shape[0] == 1 and axes_fit and channels_fit:
        return None
    return f"it is over axes {axes} of {spelled(dims(x))}"


@rule(
    "ArgMax",
    "On U55 and U65, it must be over the last axis, of 127 at most.",
    "leave it to the CPU",
    repair="arg_max_axis",
)
def arg_max_axis(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    if not _is_u55_or_u65(target):
        return None
    x = operand(node)
    axis = axis_of(node, 0)
    if axis != rank(x) - 1 or dims(x)[-1] > 127:
        return f"it is over axis {axis} of {spelled(dims(x))}"
    return None


@rule("Gather", "Only the U85 gathers, and along the first axis.", "use slices", repair="gather")
def gather_axis(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    if _is_u55_or_u65(target):
        return f"the core is {target.core}"
    if axis_of(node, 0) == 0:
        return None
    return f"it is along axis {axis_of(node, 0)}"


@rule("Softmax", "It must have fewer than 65,536 rows.", "split its rows")
def softmax_rows(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    rows = math.prod(held_shape(node.outputs[0])[-3:-1])
    if rows >= 65536:
        return f"it has {rows:,}"
    return None


@rule("Slice", "Steps must be positive, and above 1 only in height and width.", "use a strided Conv")
def slice_steps(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    height_and_width = order_of(node.outputs[0])[-3:-1]
    spans = slice_spans(node) or {}
    for axis, span in spans.items():
        if len(span) <= 1:
            continue
        if span.step < 0 or (span.step > 1 and axis not in height_and_width):
            return f"axis {axis} has a step of {span.step}"
    return None


@rule(
    "Resize",
    "On U55 and U65 both axes must grow 2, 4 or 8 times alike; on U85 bilinear ones by powers of two.",
    "resize in steps",
    repair="resize",
)
def resize_factors(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    recipe = tensorflow_recipe(node)
    is_linear = resize_modes(node)[0] == "linear"
    axes = resize_axes(node)[2:]
    if all(size == 1 for size, _, _ in axes):
        return None

    factors = set()
    for size, output, _ in axes:
        if recipe == "align_corners":
            # With the corners aligned, it is the gaps between the pixels that are multiplied.
            if size > 1:
                factors.add((output - 1) / (size - 1))
        elif size > 0 and (size, output) != (1, 1):
            factors.add(output / size)

    if not _is_u55_or_u65(target):
        is_taken = not is_linear or all(_is_power_of_two(factor) for factor in factors)
    elif is_linear and recipe == "half_pixel":
        is_taken = len(factors) == 1 and factors <= {1, 2}
    else:
        is_taken = len(factors) == 1 and factors <= {1, 2, 4, 8}
    if is_taken:
        return None
    return resize_numbers(node)


def _is_power_of_two(factor: float) -> bool:
    return factor >= 1 and math.log2(factor).is_integer()


@rule(
    "Resize", "On U55 and U65, a bilinear one needs a batch of 1.", "use a batch of 1", effect="fails", repair="resize"
)
def resize_batch(node: ir.Node, target: EthosU, precision: Precision) -> str | None:
    is_limited = _is_u55_or_u65(target) and resize_modes(node)[0] == "linear"
    if is_limited and dims(operand(node))[0] > 1:
        return resize_numbers(node)
    return None
