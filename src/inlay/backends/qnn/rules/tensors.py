"""Ranks, sizes and types."""

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.operators import BROADCASTS, MOVES_DATA, REDUCTIONS, data_tensors
from inlay.graph.quantized import tensor_parameters
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, dims, is_float, operand, operands, rank
from inlay.results import Precision
from inlay.targets.rule import rule

MOST_AXES = 5
_FOUR_AXES = (
    "And ArgMax ArgMin Asin Atan BatchNormalization Ceil Cos CumSum Elu Floor Gelu HardSwish LayerNormalization Log "
    "LogSoftmax LpNormalization Mod Neg Not Or RMSNormalization Round ScatterElements Selu Sign Sin Softplus Sqrt Tan "
    "Tanh TopK Xor"
)
_TAKE_INTEGERS = (BROADCASTS | MOVES_DATA) - {"GlobalMaxPool", "MaxPool", "PRelu", "Pow"} | {
    *("Abs", "ArgMax", "ArgMin", "Cast", "Concat", "CumSum", "DequantizeLinear", "Not", "OneHot", "Pad"),
    *("QuantizeLinear", "ReduceSum", "ScatterElements", "ScatterND"),
}
_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_MERGE_AXES = "merge axes that the operator treats alike, with a Reshape on each side"


def _too_many_axes(values: list[ir.Value], most: int) -> str | None:
    """Describe the tensor of the highest rank, if that is above `most`."""
    value = max(values, key=rank, default=None)
    if value and rank(value) > most:
        return f'"{value.name}" has rank {rank(value)}: {spelled(dims(value))}'
    return None


def _is_left_to_most_axes(node: ir.Node) -> bool:
    """A node that breaks the general limit is reported by that rule alone."""
    return _too_many_axes(data_tensors(node), MOST_AXES) is not None


@rule((), f"A tensor may have {MOST_AXES} axes at most.", _MERGE_AXES, repair="rank")
def most_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return _too_many_axes(data_tensors(node), MOST_AXES)


@rule(_FOUR_AXES, "This operator takes 4 axes at most.", _MERGE_AXES, repair="rank")
def four_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_exception = node.op_type == "Gelu" and precision == "fp16"
    if is_exception or _is_left_to_most_axes(node):
        return None
    return _too_many_axes(data_tensors(node), 4)


@rule("HardSigmoid ReduceMax ReduceMin", "In fp16 this operator takes 4 axes at most.", _MERGE_AXES, repair="rank")
def four_axes_in_half(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "fp16":
        return four_axes.test(node, target, precision)
    return None


@rule(
    "Gather",
    "A table of indices that makes 5 axes can fail the graph, or come out wrong.",
    "flatten the indices",
    effect="wrong",
    repair="rank",
)
def gathered_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if rank(operand(node, 1)) > 1 and rank(operand(node)) > 1:
        return four_axes.test(node, target, precision)
    return None


@rule("OneHot", "The indices may have 2 axes at most.", "flatten them")
def one_hot_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return _too_many_axes([operand(node)], 2)


@rule("GlobalMaxPool ReduceL2", four_axes.sentence, _MERGE_AXES, repair="reductions")
def four_axes_reduced(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    drops_axes = not attribute(node, "keepdims", 1)
    if node.op_type == "ReduceL2" and target.fp16 and (precision == "fp16" or drops_axes):
        return None
    return _too_many_axes(data_tensors(node), 4)


@rule("GroupNormalization InstanceNormalization", four_axes.sentence, _MERGE_AXES, repair="norm_axes")
def four_axes_normed(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return _too_many_axes(data_tensors(node), 4)


@rule("GatherElements GatherND", four_axes.sentence, _MERGE_AXES)
def four_axes_gathered(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_exception = node.op_type == "GatherElements" and target.htp_arch < 73 and precision == "w8a16"
    if is_exception:
        return None
    return _too_many_axes(data_tensors(node), 4)


@rule((), "Integers may have 4 axes at most.", _MERGE_AXES, effect="fails", repair="rank")
def integer_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if _is_left_to_most_axes(node):
        return None
    limited_types = [ir.DataType.INT64]
    if node.op_type in ("Slice", "Tile", "Transpose", *REDUCTIONS):
        limited_types.append(ir.DataType.INT32)
    computed = [value for value in data_tensors(node) if value.dtype in limited_types and value.const_value is None]
    return _too_many_axes(computed, 4)


@rule((), "A tensor may not be empty.", "remove the empty tensor before exporting")
def empty_tensor(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for value in data_tensors(node):
        if 0 in dims(value):
            return f'"{value.name}" has shape {spelled(dims(value))}'
    return None


@rule((), "Tensors must be float, int32, int64 or bool. Bytes can only be moved, and cast.", "cast it to one of those")
def element_type(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return None
    allowed = set(_TYPES)
    if node.op_type in MOVES_DATA or node.op_type == "Cast":
        allowed.add(ir.DataType.UINT8)
    if node.op_type == "Cast" and precision == "fp16":  # A task may hand tensors from graph to graph as they are held.
        allowed.add(ir.DataType.FLOAT16)
    for value in data_tensors(node):
        if value.dtype not in allowed:
            return f'"{value.name}" is {str(value.dtype).lower()}'
    return None


@rule((), "This operator takes floats only.", "cast its operands to float", repair="activations")
def floats_only(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if node.op_type in _TAKE_INTEGERS:
        return None
    if node.op_type == "Pow":
        checked = operands(node)[:2]
    else:
        checked = operands(node)[:1]
    for value in checked:
        if not is_float(value):
            return f'"{value.name}" is {str(value.dtype).lower()}'
    return None


@rule("Cast", "Bytes are cast neither to int64, nor from fp16.", "cast by way of int32")
def byte_cast(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    source = operand(node).dtype
    to = node.outputs[0].dtype
    from_half = precision == "fp16" and source == ir.DataType.FLOAT and to == ir.DataType.UINT8
    is_widened = source == ir.DataType.UINT8 and to == ir.DataType.INT64
    if from_half or is_widened:
        return f"it casts {str(source).lower()} to {str(to).lower()}"
    return None


@rule("QuantizeLinear DequantizeLinear", "An activation has one scale, and 8 or 16 bits.", "quantize it per tensor")
def one_scale(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if tensor_parameters(node):
        return None
    scale = operand(node, 1)
    return f'the scale "{scale.name}" has shape {spelled(dims(scale))}'
