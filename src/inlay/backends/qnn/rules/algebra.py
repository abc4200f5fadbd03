"""Products, norms, reductions and functions."""

import math
import re

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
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
    reduced_axes,
)
from inlay.results import Precision
from inlay.rewrite.patterns import spelled_norm
from inlay.targets.rule import rule

_NORMS = "LayerNormalization RMSNormalization"
_AS_MATMUL = "write it with MatMul"


@rule("Gemm", "Alpha must be 1, beta 0 or 1, and the bias one row.", _AS_MATMUL, repair="gemm")
def plain_gemm(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    bias = optional(node, 2)
    if alpha != 1 or beta not in (0, 1):
        return f"alpha is {alpha:g} and beta {beta:g}"
    has_rows = bias is not None and rank(bias) == 2 and dims(bias)[0] > 1 and precision != "fp16"
    is_spread = bias is not None and dims(bias)[-1:] != dims(node.outputs[0])[-1:] and constant(node.inputs[1]) is None
    return f"the bias has shape {spelled(dims(bias))}" if bias and (has_rows or is_spread) else None


@rule(
    "MatMul",
    "A product over 5 axes can crash the compiler, or come out wrong.",
    "merge its batch axes",
    effect="wrong",
    repair="rank",
)
def matmul_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shapes = " by ".join(spelled(dims(value)) for value in operands(node))
    return f"it multiplies {shapes}" if max(map(rank, operands(node))) == 5 else None


@rule("MatMul", "A tensor with 5 axes cannot meet a quantized matrix.", matmul_axes.advice, repair="rank")
def matmul_weight_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_weight = precision != "fp16" and rank(operand(node, 1)) == 2 and constant(node.inputs[1]) is not None
    return matmul_axes.test(node, target, precision) if is_weight else None


@rule(
    "ReduceMax ReduceMin",
    "Over the last two axes, of which the last has size 1, the result is wrong.",
    "leave that axis out",
    effect="wrong",
    repair="rank",
)
def reduced_unit_axis(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shape = dims(operand(node))
    is_exposed = reduced_axes(node) == [len(shape) - 2, len(shape) - 1] and shape[-1] == 1
    return f"the input is {spelled(shape)}" if is_exposed else None


@rule("GRU", "At 8 bits the result can be wrong.", "use w8a16", effect="wrong", repair="recurrence")
def narrow_recurrence(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_exposed = precision == "w8a8" and attribute(node, "linear_before_reset", 0)
    return "linear_before_reset is 1" if is_exposed else None


@rule("Einsum", "The equation must be a plain or batched matrix product.", _AS_MATMUL, repair="einsum")
def einsum_equation(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    equation = attribute(node, "equation").replace(" ", "")
    is_product = re.fullmatch(r"(\w*)(\w)(\w),\1(?:\3(\w)->\1\2\4|(\w)\3->\1\2\5)", equation)
    return None if is_product else f'it is "{equation}"'


@rule(
    "Attention",
    "The HTP computes it in fp16, and spelled out it can be quantized.",
    _AS_MATMUL,
    effect="slow",
    repair="attention",
)
def attention_in_float(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f"the queries are {spelled(dims(operand(node)))}"


@rule("STFT", attention_in_float.sentence, _AS_MATMUL, effect="slow", repair="stft")
def stft_in_float(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f"the signal is {spelled(dims(operand(node)))}"


@rule("Einsum", "As a MatMul, its weights get a scale for each channel.", _AS_MATMUL, effect="slow", repair="einsum")
def einsum_as_matmul(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f'it is "{attribute(node, "equation")}"'


@rule("Attention", "A mask must be float, not bool.", "add a float mask to the scores", repair="attention")
def boolean_mask(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    mask = optional(node, 3)
    return f'the mask "{mask.name}" is {str(mask.dtype).lower()}' if mask and not is_float(mask) else None


@rule("Attention", "With its scores as an output, the graph fails.", _AS_MATMUL, effect="fails", repair="attention")
def attention_scores(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return next((f'"{value.name}" is an output' for value in node.outputs[3:] if value.name), None)


@rule(
    "STFT",
    "With a window, the compiler fails with code 1002, and in fp16 the result is wrong.",
    _AS_MATMUL,
    effect="wrong",
    repair="stft",
)
def stft_window(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    window = optional(node, 2)
    return f"the window has {dims(window)[0]} samples" if window else None


@rule(_NORMS, "A norm must be over the last axis alone.", "flatten those axes first", repair="norm_axes")
def last_axis(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    x = operand(node)
    return None if axis_of(node, -1) == rank(x) - 1 else f"it starts at axis {axis_of(node, -1)} of {spelled(dims(x))}"


@rule(
    "Div Mul",
    "A spelled-out norm squares its input, which overflows fp16, and leaves few bits when quantized.",
    "transpose it, and use LayerNormalization",
    effect="slow",
    repair="moved_norm",
)
def norm_over_other_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    norm = spelled_norm(node)
    return f"it is over axes {norm.axes} of {spelled(dims(norm.x))}" if norm and not norm.is_over_last_axes else None


@rule("LayerNormalization", "Its mean and deviation cannot be outputs.", "export it for inference")
def norm_statistics(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return next((f'"{value.name}" is used' for value in node.outputs[1:] if is_used(value)), None)


@rule(
    "RMSNormalization",
    "With rows along several axes the result can be wrong: at 8 bits, in fp16, or before a Mul.",
    "merge the leading axes",
    effect="wrong",
    repair="rank",
)
def rms_rows(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shape = dims(operand(node))
    is_exposed = precision != "w8a16" or any(reader.op_type == "Mul" for reader in node.outputs[0].consumers())
    return f"the input is {spelled(shape)}" if is_exposed and sum(size > 1 for size in shape[:-1]) > 1 else None


@rule(
    "BatchNormalization",
    "With 8-bit parameters, and a Relu or Clip after it, the result is wrong.",
    "write it as a Mul and an Add",
    effect="wrong",
    repair="batch_norm",
)
def batch_norm_clamped(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    clamps = [reader.op_type for reader in node.outputs[0].consumers() if reader.op_type in ("Relu", "Clip")]
    return f"a {clamps[0]} follows" if clamps and precision == "w8a8" else None


@rule(
    "BatchNormalization",
    "A Mul and an Add do the same, and a layer before them takes them in.",
    "fold it",
    effect="slow",
    repair="batch_norm",
)
def batch_norm_folded(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f"it has {dims(operand(node, 1))[0]} channels"


@rule("LpNormalization", "Only the Euclidean norm is taken.", "divide by a ReduceSum", repair="reductions")
def euclidean_norm(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return None if attribute(node, "p", 2) == 2 else f"p is {attribute(node, 'p')}"


@rule("CumSum", "The sum must run forwards and include its own element.", _AS_MATMUL, repair="cumsum")
def plain_cumsum(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return next((f"{name} is 1" for name in ("exclusive", "reverse") if attribute(node, name, 0)), None)


@rule("CumSum", "At 8 bits the result can be wrong.", _AS_MATMUL, effect="wrong", repair="cumsum")
def narrow_cumsum(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f"it sums {spelled(dims(operand(node)))}" if precision == "w8a8" and is_float(operand(node)) else None


@rule("ArgMax ArgMin", "Of equal values, only the first can be chosen.", "set select_last_index to 0")
def first_index(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return "select_last_index is 1" if attribute(node, "select_last_index", 0) else None


@rule("Clip", "The limits must be constants.", "use Max and Min", repair="activations")
def constant_limits(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return next((f'"{value.name}" is computed' for value in operands(node)[1:] if value.const_value is None), None)


@rule("Reciprocal", "At 8 bits the result is wrong.", "divide 1 by it", effect="wrong", repair="activations")
def narrow_reciprocal(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return "the precision is w8a8" if precision == "w8a8" else None


@rule(
    "Sigmoid",
    "At 16 bits, x * Sigmoid(x) is wrong on a feature map of 9 to 12 rows.",
    "write the Sigmoid with Tanh",
    effect="wrong",
    repair="activations",
)
def silu_on_few_rows(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    x = operand(node)
    is_silu = any(reader.op_type == "Mul" and x in reader.inputs for reader in node.outputs[0].consumers())
    is_exposed = precision == "w8a16" and is_silu and x.producer() and rank(x) == 4 and 9 <= dims(x)[2] <= 12
    return f"the map is {spelled(dims(x))}" if is_exposed else None


@rule("PRelu", "A slope for each channel needs fp16 at 16 bits.", "use Relu and Mul", repair="activations")
def channel_slopes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    count = math.prod(dims(operand(node, 1)))
    return (
        f"there are {count}, and {target.name} has no fp16"
        if count > 1 and precision == "w8a16" and not target.fp16
        else None
    )


@rule("Mod", "Only the integer remainder is taken.", "use Floor, Mul and Sub")
def integer_remainder(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return "fmod is 1" if attribute(node, "fmod", 0) else None
