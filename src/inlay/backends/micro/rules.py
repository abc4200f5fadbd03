"""What an int8 TFLite file can hold. Both microcontroller families' compilers read one, so these come first."""

import math
import sys
from dataclasses import replace

import onnx_ir as ir

from inlay.graph.layout import is_fully_connected
from inlay.graph.operators import RESHAPES, clamp_limits, data_inputs, data_tensors, pad_amounts, windows
from inlay.graph.quantized import tensor_parameters
from inlay.graph.resize import tensorflow_recipe
from inlay.graph.tensors import spelled
from inlay.graph.values import (
    attribute,
    axis_of,
    constant,
    dims,
    is_float,
    is_used,
    operand,
    operands,
    optional,
    rank,
    scalar,
)
from inlay.results import Precision
from inlay.targets.gates import IN_OTHERS, gates
from inlay.targets.rule import rule, rules_in
from inlay.targets.seen import is_dilated, pad_numbers, resize_numbers, shapes, window_numbers
from inlay.targets.spec import Chip

MOST_AXES = 4
WRITTEN = RESHAPES | {
    *("Abs", "Add", "ArgMax", "AveragePool", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "DepthToSpace"),
    *("DequantizeLinear", "Div", "Elu", "Exp", "Gather", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool"),
    *("HardSwish", "LeakyRelu", "Log", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "PRelu", "Pad", "Pow"),
    *("QuantizeLinear", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Resize", "Sigmoid", "Slice"),
    *("Softmax", "SpaceToDepth", "Split", "Sqrt", "Sub", "Tanh", "Tile", "Transpose"),
    *("Ceil", "Cos", "Floor", "Round", "Sin"),
}
_WINDOWS = "AveragePool Conv ConvTranspose MaxPool"


@rule((), "The chip computes in integers only.", "use w8a8")
def only_int8(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if precision == "fp16":
        return f"the precision is {precision}"
    return None


@rule((), "Tensors must be float, or int8, but for indices.", "compute it outside the model")
def quantized_tensors(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        if _converts_an_8_bit_edge(node):
            return None
        return "its integers are inside the model, or have several scales or 16 bits"
    if node.op_type == "Cast" or (node.op_type in RESHAPES and not is_float(operand(node))):
        if _moves_computed_indices(node):
            return None
        return f"it makes {_type_name(node.outputs[0])} from {_type_name(operand(node))}"
    if all(value.const_value is not None for _, value in data_inputs(node)):
        return "its result is a constant"

    if node.op_type in ("ArgMax", "Gather"):
        must_be_float = [operand(node)]
    else:
        must_be_float = data_tensors(node)
    for value in must_be_float:
        if not is_float(value) or 0 in dims(value):
            return f'"{value.name}" is {_type_name(value)}{spelled(dims(value))}'
    return None


def _converts_an_8_bit_edge(node: ir.Node) -> bool:
    if not operand(node).is_graph_input() and not node.outputs[0].is_graph_output():
        return False
    parameters = tensor_parameters(node)
    if parameters is None:
        return False
    _, zero_point = parameters
    return zero_point.itemsize == 1


def _moves_computed_indices(node: ir.Node) -> bool:
    are_indices = all(value.dtype in (ir.DataType.INT32, ir.DataType.INT64) for value in data_tensors(node))
    return are_indices and operand(node).const_value is None


def _type_name(value: ir.Value) -> str:
    return str(value.dtype).lower()


@rule(_WINDOWS, "Convolutions and pools are 2-D.", "use constant weights, and fewer frames", repair="as_2d")
def two_dimensions(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if len(windows(node)) == 2:
        return None
    return window_numbers(node)


@rule(
    WRITTEN - RESHAPES, f"A tensor may have {MOST_AXES} axes at most.", "merge axes that it treats alike", repair="rank"
)
def most_axes(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    widest = max(data_tensors(node), key=rank)
    if rank(widest) > MOST_AXES:
        return f'"{widest.name}" is {spelled(dims(widest))}'
    return None


@rule("Conv ConvTranspose PRelu", "Weights and bias must be constants.", "export them as initializers")
def constant_weights(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    for value in operands(node)[1:]:
        if value.const_value is None:
            return f'"{value.name}" is computed'
    return None


@rule(
    "ConvTranspose",
    "There are no groups or dilations, and nothing beyond the last window.",
    "insert zeros, and use a Conv",
    repair="conv_transpose",
)
def plain_transpose(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    for axis in windows(node):
        end_of_last_window = (axis.size - 1) * axis.stride + axis.kernel
        if axis.before + axis.output > end_of_last_window:
            return window_numbers(node)
    if is_dilated(node) or attribute(node, "group", 1) > 1:
        return window_numbers(node)
    return None


@rule("MaxPool", "There are no dilations, and no indices.", "pool each axis in turn", repair="max_pool")
def plain_max_pool(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    gives_indices = any(is_used(value) for value in node.outputs[1:])
    if is_dilated(node) or gives_indices:
        return window_numbers(node)
    return None


@rule(
    "AveragePool",
    "There are no dilations. Padding must count in the mean, unless it is SAME padding.",
    "use a depthwise Conv",
    repair="average_pool",
)
def plain_average_pool(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    axes = windows(node)
    if attribute(node, "count_include_pad", 0):
        is_written = all(axis.needed_after <= axis.after for axis in axes)
    else:
        is_padded = any(axis.is_padded for axis in axes)
        is_written = not is_padded or all(axis.is_same for axis in axes)
    if is_written and not is_dilated(node):
        return None
    return window_numbers(node)


@rule(
    "Gemm",
    "The weights and a bias of one row must be constants, with alpha and beta of 1.",
    "use MatMul",
    repair="gemm",
)
def plain_gemm(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    bias = optional(node, 2)
    scales = (attribute(node, "alpha", 1), attribute(node, "beta", 1))
    is_row = bias is None or (constant(bias) is not None and math.prod(dims(bias)[:-1]) == 1)
    if is_fully_connected(node) and is_row and scales == (1, 1):
        return None
    return f"{shapes(node)}, with alpha and beta {scales}"


@rule("MatMul", "Both sides must have 2 axes or more.", "give a vector an axis of size 1", repair="rank")
def matrix_sides(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    has_a_vector = any(rank(value) < 2 for value in operands(node))
    if has_a_vector and not is_fully_connected(node):
        return shapes(node)
    return None


@rule("Div", "Division by a constant is written as a product.", "multiply by its inverse", repair="activations")
def constant_divisor(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    divisor = constant(node.inputs[1])
    if divisor is not None and divisor.all():
        return shapes(node)
    return None


@rule("Pow", "The only power is the inverse square root.", "use Mul", repair="activations")
def inverse_root(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    exponent = scalar(node.inputs[1])
    if exponent != -0.5:
        return f"the exponent is {exponent}"
    return None


@rule("Clip", "The limits must be constants.", "use Max and Min", repair="activations")
def constant_limits(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if clamp_limits(node):
        return None
    return "one is computed"


@rule("Max Min", "There must be two operands.", "take them in pairs", repair="variadic")
def two_operands(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if len(node.inputs) == 2:
        return None
    return f"there are {len(node.inputs)}"


@rule(
    "Softmax",
    "It must be over the last axis, or the channels.",
    "transpose that axis to the end",
    repair="softmax_axis",
)
def softmax_axis(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    axis = axis_of(node, -1)
    if axis in (1, rank(operand(node)) - 1):
        return None
    return f"it is over axis {axis} of {spelled(dims(operand(node)))}"


@rule("Pad", 'Padding is "constant" or "reflect", and never negative.', "use Slice and Concat", repair="pad")
def pad_mode(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if attribute(node, "mode", "constant") not in ("constant", "reflect"):
        return pad_numbers(node)
    for before, after in pad_amounts(node) or ():
        if before < 0 or after < 0:
            return pad_numbers(node)
    return None


@rule(
    "Resize",
    "It must be nearest or bilinear, on an image, with TensorFlow's positions.",
    "use half_pixel, to given sizes",
    repair="resize",
)
def resize_recipe(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if tensorflow_recipe(node):
        return None
    return resize_numbers(node)


@rule("ArgMax", "The first index wins a tie.", IN_OTHERS)
def first_index(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if attribute(node, "select_last_index", 0):
        return "select_last_index is 1"
    return None


@rule("DepthToSpace", 'Blocks are in "DCR" order.', "reorder the channels before it", repair="pixel_shuffle")
def block_order(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if attribute(node, "mode") == "CRD":
        return 'the mode is "CRD"'
    return None


_ALL_RULES = [*gates(WRITTEN, "Int8 TFLite has no such operator."), *rules_in(sys.modules[__name__])]
# A node that breaks any of them cannot be in the file at all, even for the CPU.
GATES = [replace(gate, effect="unwritable") for gate in _ALL_RULES]


# The rules from here on are no gates, as a file can hold what they refuse. Each vendor's rules import them.
@rule("DepthToSpace SpaceToDepth", "The NPU has no such operator.", "use slices", repair="pixel_shuffle")
def no_blocks(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return f"it is {node.op_type}"
