"""Products, norms, reductions and functions."""

import math
import re

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.tensors import spelled
from inlay.graph.values import (
    attribute,
    axis_of,
    both_ways,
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
from inlay.rewrite.lower.masked_heads import padded_attention
from inlay.rewrite.patterns import spelled_norm
from inlay.targets.rule import rule

_NORMS = "LayerNormalization RMSNormalization"
_AS_MATMUL = "write it with MatMul"


@rule("Gemm", "Alpha must be 1, beta 0 or 1, and the bias one row.", _AS_MATMUL, repair="gemm")
def plain_gemm(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    if alpha != 1 or beta not in (0, 1):
        return f"alpha is {alpha:g} and beta {beta:g}"
    bias = optional(node, 2)
    if bias is None:
        return None
    has_rows = rank(bias) == 2 and dims(bias)[0] > 1 and precision != "fp16"
    is_broadcast = dims(bias)[-1:] != dims(node.outputs[0])[-1:] and constant(node.inputs[1]) is None
    if has_rows or is_broadcast:
        return f"the bias has shape {spelled(dims(bias))}"
    return None


@rule(
    "MatMul",
    "A product over 5 axes can crash the compiler, or come out wrong.",
    "merge its batch axes",
    effect="wrong",
    repair="rank",
)
def matmul_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    left, right = operands(node)
    if max(rank(left), rank(right)) == 5:
        return f"it multiplies {spelled(dims(left))} by {spelled(dims(right))}"
    return None


@rule("MatMul", "A tensor with 5 axes cannot meet a quantized matrix.", matmul_axes.advice, repair="rank")
def matmul_weight_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_weight = precision != "fp16" and rank(operand(node, 1)) == 2 and constant(node.inputs[1]) is not None
    if is_weight:
        return matmul_axes.test(node, target, precision)
    return None


@rule(
    "ReduceMax ReduceMin",
    "Over the last two axes, of which the last has size 1, the result is wrong.",
    "leave that axis out",
    effect="wrong",
    repair="rank",
)
def reduced_unit_axis(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shape = dims(operand(node))
    last_two_axes = [len(shape) - 2, len(shape) - 1]
    if reduced_axes(node) == last_two_axes and shape[-1] == 1:
        return f"the input is {spelled(shape)}"
    return None


@rule("GRU", "At 8 bits the result can be wrong.", "use w8a16", effect="wrong", repair="recurrence")
def narrow_recurrence(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "w8a8" and attribute(node, "linear_before_reset", 0):
        return "linear_before_reset is 1"
    return None


@rule("Einsum", "The equation must be a plain or batched matrix product.", _AS_MATMUL, repair="einsum")
def einsum_equation(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    equation = attribute(node, "equation").replace(" ", "")
    # It matches "ij,jk->ik" and "ij,kj->ik", with the same batch axes before each of the three.
    is_product = re.fullmatch(r"(\w*)(\w)(\w),\1(?:\3(\w)->\1\2\4|(\w)\3->\1\2\5)", equation)
    if is_product:
        return None
    return f'it is "{equation}"'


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
    if mask and not is_float(mask):
        return f'the mask "{mask.name}" is {str(mask.dtype).lower()}'
    return None


@rule("Attention", "With its scores as an output, the graph fails.", _AS_MATMUL, effect="fails", repair="attention")
def attention_scores(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for value in node.outputs[3:]:
        if value.name:
            return f'"{value.name}" is an output'
    return None


@rule(
    "STFT",
    "With a window, the compiler fails with code 1002, and in fp16 the result is wrong.",
    _AS_MATMUL,
    effect="wrong",
    repair="stft",
)
def stft_window(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    window = optional(node, 2)
    if window:
        return f"the window has {dims(window)[0]} samples"
    return None


@rule(_NORMS, "A norm must be over the last axis alone.", "flatten those axes first", repair="norm_axes")
def last_axis(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    x = operand(node)
    axis = axis_of(node, -1)
    if axis != rank(x) - 1:
        return f"it starts at axis {axis} of {spelled(dims(x))}"
    return None


@rule(
    "Div Mul",
    "A spelled-out norm squares its input, which overflows fp16, and leaves few bits when quantized.",
    "transpose it, and use LayerNormalization",
    effect="slow",
    repair="moved_norm",
)
def norm_over_other_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    norm = spelled_norm(node)
    if norm and not norm.is_over_last_axes:
        return f"it is over axes {norm.axes} of {spelled(dims(norm.x))}"
    return None


@rule("LayerNormalization", "Its mean and deviation cannot be outputs.", "export it for inference")
def norm_statistics(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for value in node.outputs[1:]:
        if is_used(value):
            return f'"{value.name}" is used'
    return None


@rule(
    "RMSNormalization",
    "With rows along several axes the result can be wrong: at 8 bits, in fp16, or before a Mul.",
    "merge the leading axes",
    effect="wrong",
    repair="rank",
)
def rms_rows(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shape = dims(operand(node))
    row_axes = [size for size in shape[:-1] if size > 1]
    is_before_a_mul = any(reader.op_type == "Mul" for reader in node.outputs[0].consumers())
    if len(row_axes) > 1 and (precision != "w8a16" or is_before_a_mul):
        return f"the input is {spelled(shape)}"
    return None


@rule(
    "BatchNormalization",
    "With 8-bit parameters, and a Relu or Clip after it, the result is wrong.",
    "write it as a Mul and an Add",
    effect="wrong",
    repair="batch_norm",
)
def batch_norm_clamped(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision != "w8a8":
        return None
    for reader in node.outputs[0].consumers():
        if reader.op_type in ("Relu", "Clip"):
            return f"a {reader.op_type} follows"
    return None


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
    p = attribute(node, "p", 2)
    if p != 2:
        return f"p is {p}"
    return None


@rule("CumSum", "The sum must run forwards and include its own element.", _AS_MATMUL, repair="cumsum")
def plain_cumsum(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for name in ("exclusive", "reverse"):
        if attribute(node, name, 0):
            return f"{name} is 1"
    return None


@rule("CumSum", "At 8 bits the result can be wrong.", _AS_MATMUL, effect="wrong", repair="cumsum")
def narrow_cumsum(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "w8a8" and is_float(operand(node)):
        return f"it sums {spelled(dims(operand(node)))}"
    return None


@rule("ArgMax ArgMin", "Of equal values, only the first can be chosen.", "set select_last_index to 0")
def first_index(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if attribute(node, "select_last_index", 0):
        return "select_last_index is 1"
    return None


@rule("Clip", "The limits must be constants.", "use Max and Min", repair="activations")
def constant_limits(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for limit in operands(node)[1:]:
        if limit.const_value is None:
            return f'"{limit.name}" is computed'
    return None


@rule("Reciprocal", "At 8 bits the result is wrong.", "divide 1 by it", effect="wrong", repair="activations")
def narrow_reciprocal(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "w8a8":
        return "the precision is w8a8"
    return None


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
    if precision != "w8a16" or not is_silu or x.producer() is None:
        return None
    if rank(x) == 4 and 9 <= dims(x)[2] <= 12:
        return f"the map is {spelled(dims(x))}"
    return None


@rule("PRelu", "A slope for each channel needs fp16 at 16 bits.", "use Relu and Mul", repair="activations")
def channel_slopes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    count = math.prod(dims(operand(node, 1)))
    if count > 1 and precision == "w8a16" and not target.fp16:
        return f"there are {count}, and {target.name} has no fp16"
    return None


@rule("Mod", "Only the integer remainder is taken.", "use Floor, Mul and Sub")
def integer_remainder(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if attribute(node, "fmod", 0):
        return "fmod is 1"
    return None


@rule(
    "Add",
    "A mask with one row for all the queries takes several times as long to add to the scores as one with a row each.",
    "expand the mask along the queries",
    effect="slow",
    repair="spread_mask",
)
def mask_of_one_row(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    total = node.outputs[0]
    feeds_a_softmax = any(reader.op_type == "Softmax" for reader in total.consumers())
    if precision == "fp16" or not feeds_a_softmax or rank(total) != 4:
        return None
    _, heads, queries, keys = dims(total)
    for scores, mask in both_ways(node):
        is_one_row = rank(mask) == 4 and dims(mask)[1:] == (1, 1, keys) and constant(mask) is None
        if is_one_row and dims(scores) == dims(total) and heads > 1 and queries > 1:
            return f"it has the shape {list(dims(mask))}, for {queries:,} queries"
    return None


# From so many tokens, and so many values in all their keys, a branch for each head takes 13 to 21% fewer cycles.
# With half as many values it takes 5% more.
LEAST_TOKENS_FOR_BRANCHES = 256
LEAST_VALUES_FOR_BRANCHES = 256 * 768


@rule(
    "Transpose",
    "Over many tokens, attention is faster with a branch for each head, whose softmax is masked in one kernel.",
    "split the heads, and select the scores with Where",
    effect="slow",
    repair="masked_heads",
)
def long_masked_attention(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision != "w8a16":
        return None
    attention = padded_attention(node)
    if attention is None:
        return None
    _, queries, heads, _ = dims(operand(attention.queries))
    _, keys, _, size = dims(operand(attention.keys))
    if min(queries, keys) < LEAST_TOKENS_FOR_BRANCHES or keys * heads * size < LEAST_VALUES_FOR_BRANCHES:
        return None
    return f"it has {heads} heads of {size}, for {keys:,} tokens"
