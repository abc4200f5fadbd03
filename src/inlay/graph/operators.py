"""What ONNX's operators mean, apart from any chip."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.values import (
    MULTIPLY_ADDS,
    attribute,
    constant,
    dims,
    integers,
    is_static,
    operand,
    operands,
    optional,
    rank,
    results,
    scalar,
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
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
# From this input on, an operator's inputs are settings, not data.
_FIRST_SETTING = {
    **dict.fromkeys((*REDUCTIONS, "Clip", "CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("OneHot", "Squeeze", "Tile", "TopK", "Unsqueeze", "DequantizeLinear", "QuantizeLinear"), 1),
    "NonMaxSuppression": 2,
}
_PASS_VALUES_ON = RESHAPES | {"Transpose", "Gather", "GatherElements", "GatherND", "QuantizeLinear", "DequantizeLinear"}
# Within a millionth.
_FLAT_BEYOND = {"Gelu": (-5.5, math.inf), "HardSwish": (-3.0, math.inf), "Sigmoid": (-14.0, 14.0), "Tanh": (-7.5, 7.5)}


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    end = _FIRST_SETTING.get(node.op_type, len(node.inputs))
    return [(index, value) for index, value in enumerate(node.inputs[:end]) if value is not None]


def setting_inputs(node: ir.Node) -> list[ir.Value]:
    return operands(node)[len(data_inputs(node)) :]


def data_tensors(node: ir.Node) -> list[ir.Value]:
    return [*(value for _, value in data_inputs(node)), *results(node)]


def has_static_shapes(node: ir.Node) -> bool:
    return all(map(is_static, (*operands(node), *results(node))))


def unsaturated_range(value: ir.Value) -> tuple[float, float]:
    """The range beyond which the tensor's values are all the same to whatever reads it."""
    spans = [(-math.inf, math.inf)] if value.is_graph_output() or not value.uses() else []
    for reader in value.consumers():
        passes = reader.op_type in _PASS_VALUES_ON
        spans.append(
            unsaturated_range(reader.outputs[0]) if passes else _FLAT_BEYOND.get(reader.op_type, (-math.inf, math.inf))
        )
    return min(low for low, _ in spans), max(high for _, high in spans)


def clamped_range(value: ir.Value) -> tuple[float, float]:
    """The same, where a Relu or a Clip counts too."""
    limits = [clamp_limits(reader) or unsaturated_range(value) for reader in value.consumers()]
    if value.is_graph_output() or not limits:
        return -math.inf, math.inf
    return min(low for low, _ in limits), max(high for _, high in limits)


def clamp_limits(node: ir.Node | None) -> tuple[float, float] | None:
    if node is None or node.op_type not in ("Relu", "Clip"):
        return None
    if node.op_type == "Relu":
        return 0, math.inf
    low, high = (
        unbounded if optional(node, index) is None else scalar(optional(node, index))
        for index, unbounded in ((1, -math.inf), (2, math.inf))
    )
    return None if low is None or high is None else (low, high)


def pad_amounts(node: ir.Node) -> list[tuple[int, int]] | None:
    """What a Pad node adds before and after each axis. None if that is not constant."""
    count = rank(operand(node))
    pads = integers(operand(node, 1))
    axes = list(range(count)) if optional(node, 3) is None else integers(optional(node, 3))
    if pads is None or axes is None:
        return None
    given = {axis % count: (pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(count)]


def resize_scales(node: ir.Node) -> list[float]:
    """The factor by which a Resize node with constant settings maps positions, on each axis."""
    sizes = dims(operand(node))
    outputs = dims(node.outputs[0])
    given = constant(optional(node, 2))
    axes = [axis % len(sizes) for axis in attribute(node, "axes", range(len(sizes)))]
    if given is None or not given.size:
        given = np.array(integers(optional(node, 3)) or [outputs[axis] for axis in axes]) / np.take(sizes, axes)
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        given[:] = given if policy == "stretch" else given.min() if policy == "not_larger" else given.max()
    by_axis = dict(zip(axes, given.tolist(), strict=True))
    return [by_axis.get(axis, 1.0) for axis in range(len(sizes))]


def slice_spans(node: ir.Node) -> dict[int, range] | None:
    """The indices that a Slice node takes on each axis that it names. None if they are not constant."""
    if any(value.const_value is None for value in setting_inputs(node)):
        return None
    shape = dims(operand(node))
    (starts, ends, axes, steps) = (integers(optional(node, i)) or [] for i in range(1, 5))
    spans = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    # Going backwards from before the first element, ONNX takes that element, and Python nothing.
    return {
        axis % len(shape): range(shape[axis])[max(start, -shape[axis]) : end : step] for start, end, axis, step in spans
    }


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool moves along one axis."""

    size: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        """Whether its padding is what TensorFlow calls SAME."""
        total = max((self.output - 1) * self.stride + self.span - self.size, 0)
        return self.output == -(-self.size // self.stride) and self.before == total // 2

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.needed_after)

    @property
    def needed_after(self) -> int:
        """How far the last window reaches past the input. With `ceil_mode`, that can be more than the padding."""
        return max((self.output - 1) * self.stride + self.span - self.size - self.before, 0)


def windows(node: ir.Node) -> list[Window]:
    """The node's window along each spatial axis, with `auto_pad` and `output_shape` worked out."""
    sizes = dims(operand(node))[2:]
    outputs = dims(node.outputs[0])[2:]
    count = len(sizes)
    mode = attribute(node, "auto_pad", "NOTSET")
    kernels = attribute(node, "kernel_shape") or dims(operand(node, 1))[2:]
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count)
    extra = attribute(node, "output_padding", [0] * count)
    found = []
    for axis, (size, output, kernel, stride) in enumerate(zip(sizes, outputs, kernels, strides, strict=True)):
        before = pads[axis]
        after = pads[axis + count]
        span = (kernel - 1) * dilations[axis] + 1
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            inner, outer = (size, output - extra[axis]) if node.op_type == "ConvTranspose" else (output, size)
            total = max((inner - 1) * stride + span - outer, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        found.append(Window(size, output, kernel, stride, dilations[axis], before, after))
    return found


def is_depthwise(node: ir.Node) -> bool:
    """Whether the Conv has one kernel for each channel, and no more."""
    return node.op_type == "Conv" and dims(operand(node, 1))[:2] == (attribute(node, "group", 1), 1)


def multiply_adds(node: ir.Node) -> int:
    """The node's multiply-adds, for the operators that hold nearly all of a network's arithmetic; else 0."""
    if MULTIPLY_ADDS in node.meta:
        return int(node.meta[MULTIPLY_ADDS])
    if not has_static_shapes(node) or not results(node):
        return 0
    try:
        return _multiply_adds(node, [dims(value) for value in operands(node)])
    except IndexError:  # An invalid node, which is explained where it is placed.
        return 0


def _multiply_adds(node: ir.Node, shapes: list[tuple[int, ...]]) -> int:
    size = math.prod(dims(results(node)[0]))
    match node.op_type:
        case "Conv" | "FusedConv" | "ConvInteger":
            return size * math.prod(shapes[1][1:])
        case "ConvTranspose":
            return math.prod(shapes[0]) * math.prod(shapes[1][1:])
        case "MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm" | "MatMulNBits" | "MatMulInteger":
            return size * shapes[0][-2 if attribute(node, "transA", 0) else -1]
        case "RNN" | "GRU" | "LSTM":
            return math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
        case "Einsum" if len(shapes) > 1:
            terms = attribute(node, "equation").replace(" ", "").replace("...", "").split("->")[0].split(",")
            pairs = zip(terms, shapes, strict=True)
            return math.prod({key: n for term, shape in pairs for key, n in zip(term[::-1], shape[::-1])}.values())  # noqa: B905
        case "Attention" if node.domain:
            return math.prod(shapes[0]) * shapes[1][1] + 2 * size * shapes[0][1]
        case "Attention" | "MultiHeadAttention" if len(shapes) > 1:
            return 2 * size * shapes[1][-2]
    return 0


def is_standard(node: ir.Node) -> bool:
    """ONNX Runtime has operators of its own under the standard's names, such as Gelu and Attention."""
    return node.domain == ""
