"""What ONNX's operators mean, apart from any chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import (
    MULTIPLY_ADDS,
    attribute,
    both_ways,
    constant,
    dims,
    integers,
    is_static,
    made_by,
    operand,
    operands,
    optional,
    optional_scalar,
    rank,
    results,
)

RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Every element of the output is an element of the first input.
MOVES_DATA = RESHAPES | {
    *("DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "MaxPool", "ReduceMax"),
    *("ReduceMin", "Slice", "SpaceToDepth", "Split", "Tile", "TopK", "Transpose"),
}
MULTIPLIES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
UNARY = frozenset(
    {
        *("Abs", "Asin", "Atan", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
        *("HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Log", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu"),
        *("Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Tan", "Tanh", "ThresholdedRelu"),
    }
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCASTS = COMPARISONS | {
    "Add",
    "And",
    "Div",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Or",
    "PRelu",
    "Pow",
    "Sub",
    "Where",
    "Xor",
}
REDUCTIONS = frozenset(
    {
        *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
        *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
    }
)
# From this input on, an operator's inputs are settings, not data.
_FIRST_SETTING = {
    **dict.fromkeys((*REDUCTIONS, "Clip", "CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("OneHot", "Squeeze", "Tile", "TopK", "Unsqueeze", "DequantizeLinear", "QuantizeLinear"), 1),
    "NonMaxSuppression": 2,
}
_PASS_VALUES_ON = RESHAPES | {"Transpose", "Gather", "GatherElements", "GatherND", "QuantizeLinear", "DequantizeLinear"}
# Outside these ranges, each function is flat to within a millionth.
_FLAT_BEYOND = {"Gelu": (-5.5, math.inf), "HardSwish": (-3.0, math.inf), "Sigmoid": (-14.0, 14.0), "Tanh": (-7.5, 7.5)}
_UNBOUNDED = (-math.inf, math.inf)


def is_standard(node: ir.Node) -> bool:
    """ONNX Runtime has operators of its own under the standard's names, such as Gelu and Attention."""
    return node.domain == ""


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that hold data rather than settings, each with its index."""
    end = _FIRST_SETTING.get(node.op_type, len(node.inputs))
    return [(index, value) for index, value in enumerate(node.inputs[:end]) if value is not None]


def computed_inputs(node: ir.Node) -> list[ir.Value]:
    """The data inputs that are not constants."""
    return [value for _, value in data_inputs(node) if value.const_value is None]


def setting_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that hold settings, such as axes, sizes and limits."""
    return operands(node)[len(data_inputs(node)) :]


def data_tensors(node: ir.Node) -> list[ir.Value]:
    inputs = [value for _, value in data_inputs(node)]
    return inputs + results(node)


def has_static_shapes(node: ir.Node) -> bool:
    return all(map(is_static, operands(node) + results(node)))


def silu_input(node: ir.Node) -> ir.Value | None:
    """The x of x * Sigmoid(x), if the node is the Sigmoid or the Mul of such a pair."""
    if node.op_type == "Sigmoid":
        readers = node.outputs[0].consumers()
        if readers and all(reader.op_type == "Mul" and operand(node) in reader.inputs for reader in readers):
            return operand(node)
    if node.op_type == "Mul":
        for x, gate in both_ways(node):
            sigmoid = made_by(gate, "Sigmoid")
            if sigmoid is not None and operand(sigmoid) is x:
                return x
    return None


def unsaturated_range(value: ir.Value) -> tuple[float, float]:
    """The range beyond which the tensor's values are all the same to whatever reads it."""
    if value.is_graph_output() or not value.uses():
        return _UNBOUNDED
    ranges = []
    for reader in value.consumers():
        if reader.op_type in _PASS_VALUES_ON:
            ranges.append(unsaturated_range(reader.outputs[0]))
        else:
            ranges.append(_FLAT_BEYOND.get(reader.op_type, _UNBOUNDED))
    return _union(ranges)


def clamped_range(value: ir.Value) -> tuple[float, float]:
    """Like `unsaturated_range`, but a Relu or a Clip that reads the tensor counts as saturating too."""
    if value.is_graph_output() or not value.uses():
        return _UNBOUNDED
    ranges = []
    for reader in value.consumers():
        limits = clamp_limits(reader)
        if limits is None:
            limits = unsaturated_range(value)
        ranges.append(limits)
    return _union(ranges)


def _union(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    low, high = ranges[0]
    for other_low, other_high in ranges[1:]:
        low = min(low, other_low)
        high = max(high, other_high)
    return low, high


def clamp_limits(node: ir.Node | None) -> tuple[float, float] | None:
    """The limits of a Relu, or of a Clip whose limits are constant. None for any other node."""
    if node is None or node.op_type not in ("Relu", "Clip"):
        return None
    if node.op_type == "Relu":
        return 0, math.inf
    low = optional_scalar(node, 1, -math.inf)
    high = optional_scalar(node, 2, math.inf)
    if low is None or high is None:
        return None
    return low, high


def pad_amounts(node: ir.Node) -> list[tuple[int, int]] | None:
    """What a Pad node adds before and after each axis. None if that is not constant."""
    axis_count = rank(operand(node))
    pads = integers(operand(node, 1))
    axes: list[int] | None = list(range(axis_count))
    if optional(node, 3) is not None:
        axes = integers(operand(node, 3))
    if pads is None or axes is None:
        return None

    amounts = [(0, 0)] * axis_count
    for index, axis in enumerate(axes):
        amounts[axis % axis_count] = (pads[index], pads[index + len(axes)])
    return amounts


def resize_scales(node: ir.Node) -> list[float]:
    """The factor by which a Resize node with constant settings maps positions, on each axis."""
    input_shape = dims(operand(node))
    axis_count = len(input_shape)
    axes = [axis % axis_count for axis in attribute(node, "axes", range(axis_count))]

    given = constant(optional(node, 2))
    if given is None or not given.size:
        sizes = integers(optional(node, 3))
        if not sizes:
            sizes = [dims(node.outputs[0])[axis] for axis in axes]
        given = np.array(sizes) / np.take(input_shape, axes)
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy == "not_larger":
            given[:] = given.min()
        elif policy != "stretch":
            given[:] = given.max()

    scales = [1.0] * axis_count
    for axis, scale in zip(axes, given.tolist(), strict=True):
        scales[axis] = scale
    return scales


def slice_spans(node: ir.Node) -> dict[int, range] | None:
    """The indices that a Slice node takes on each axis that it names. None if they are not constant."""
    if any(value.const_value is None for value in setting_inputs(node)):
        return None
    shape = dims(operand(node))
    starts = integers(optional(node, 1)) or []
    ends = integers(optional(node, 2)) or []
    axes = integers(optional(node, 3)) or range(len(starts))
    steps = integers(optional(node, 4)) or [1] * len(starts)

    spans = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = shape[axis]
        # Going backwards from before the first element, ONNX takes that element, and Python nothing.
        first = max(start, -size)
        spans[axis % len(shape)] = range(size)[first:end:step]
    return spans


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool moves along one axis.

    `size` and `output` are the lengths of the axis in the input and in the result. `before` and `after` are the pads.
    """

    size: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """The length of the kernel once it is dilated."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        """Whether its padding is what TensorFlow calls SAME."""
        total_padding = max(self._covered - self.size, 0)
        return self.output == math.ceil(self.size / self.stride) and self.before == total_padding // 2

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.needed_after)

    @property
    def needed_after(self) -> int:
        """How far the last window reaches past the input. With `ceil_mode`, that can be more than the padding."""
        return max(self._covered - self.size - self.before, 0)

    def tap_positions(self) -> Array:
        """Where each tap reads for each output, as [outputs, taps]. A position outside the input is in the padding."""
        starts = np.arange(self.output) * self.stride - self.before
        offsets = np.arange(self.kernel) * self.dilation
        return starts[:, None] + offsets

    @property
    def _covered(self) -> int:
        """The length from the start of the first window to the end of the last."""
        return (self.output - 1) * self.stride + self.span


def windows(node: ir.Node) -> list[Window]:
    """The node's window along each spatial axis, with `auto_pad` and `output_shape` worked out."""
    sizes = dims(operand(node))[2:]
    outputs = dims(node.outputs[0])[2:]
    axis_count = len(sizes)
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    kernels = attribute(node, "kernel_shape") or dims(operand(node, 1))[2:]
    strides = attribute(node, "strides", [1] * axis_count)
    dilations = attribute(node, "dilations", [1] * axis_count)
    pads = attribute(node, "pads", [0] * 2 * axis_count)
    output_padding = attribute(node, "output_padding", [0] * axis_count)
    has_implicit_pads = auto_pad.startswith("SAME") or "output_shape" in node.attributes

    found = []
    for axis, (size, output, kernel, stride) in enumerate(zip(sizes, outputs, kernels, strides, strict=True)):
        before = pads[axis]
        after = pads[axis + axis_count]
        if has_implicit_pads:
            span = (kernel - 1) * dilations[axis] + 1
            if node.op_type == "ConvTranspose":
                total = (size - 1) * stride + span - (output - output_padding[axis])
            else:
                total = (output - 1) * stride + span - size
            total = max(total, 0)
            if auto_pad == "SAME_UPPER":
                before = total // 2
            else:
                before = total - total // 2
            after = total - before
        found.append(Window(size, output, kernel, stride, dilations[axis], before, after))
    return found


def needed_pads(axes: Sequence[Window]) -> list[int]:
    """The `pads` attribute that gives these windows without `auto_pad` or `ceil_mode`."""
    befores = [window.before for window in axes]
    afters = [window.needed_after for window in axes]
    return befores + afters


def has_weights(node: ir.Node) -> bool:
    """Whether the node is a layer: a convolution or a matrix product with a constant."""
    return node.op_type in MULTIPLIES and operand(node, 1).const_value is not None


def is_depthwise(node: ir.Node) -> bool:
    """Whether the Conv has one kernel for each channel, and no more."""
    return node.op_type == "Conv" and dims(operand(node, 1))[:2] == (attribute(node, "group", 1), 1)


def multiply_adds(node: ir.Node) -> int:
    """The node's multiply-adds, for the operators that hold nearly all of a network's arithmetic; else 0."""
    if MULTIPLY_ADDS in node.meta:
        return int(node.meta[MULTIPLY_ADDS])
    if not has_static_shapes(node) or not results(node):
        return 0
    shapes = [dims(value) for value in operands(node)]
    try:
        return _multiply_adds(node, shapes)
    except IndexError:
        # The node is invalid, which is explained where it is placed.
        return 0


def _multiply_adds(node: ir.Node, shapes: list[tuple[int, ...]]) -> int:
    output_size = math.prod(dims(results(node)[0]))
    match node.op_type:
        case "Conv" | "FusedConv" | "ConvInteger":
            return output_size * math.prod(shapes[1][1:])
        case "ConvTranspose":
            return math.prod(shapes[0]) * math.prod(shapes[1][1:])
        case "MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm" | "MatMulNBits" | "MatMulInteger":
            if attribute(node, "transA", 0):
                return output_size * shapes[0][-2]
            return output_size * shapes[0][-1]
        case "RNN" | "GRU" | "LSTM":
            positions = math.prod(shapes[0][:2])
            return positions * (math.prod(shapes[1]) + math.prod(shapes[2]))
        case "Einsum" if len(shapes) > 1:
            return _einsum_multiply_adds(attribute(node, "equation"), shapes)
        case "Attention" if not is_standard(node):
            # ONNX Runtime's Attention also projects its input to queries, keys and values.
            projections = math.prod(shapes[0]) * shapes[1][1]
            return projections + 2 * output_size * shapes[0][1]
        case "Attention" | "MultiHeadAttention" if len(shapes) > 1:
            return 2 * output_size * shapes[1][-2]
    return 0


def _einsum_multiply_adds(equation: str, shapes: list[tuple[int, ...]]) -> int:
    """The product of the sizes of all the letters. The axes that an ellipsis stands for are not counted."""
    inputs, _, _ = equation.replace(" ", "").replace("...", "").partition("->")
    sizes = {}
    for term, shape in zip(inputs.split(","), shapes, strict=True):
        for letter, size in zip(reversed(term), reversed(shape), strict=False):
            sizes[letter] = size
    return math.prod(sizes.values())
