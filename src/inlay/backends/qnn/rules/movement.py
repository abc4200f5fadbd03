"""Padding, gathering, scattering and sorting."""

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.operators import pad_amounts
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, axis_of, dims, is_float, operand, rank
from inlay.results import Precision
from inlay.rewrite.lower.unit_rows import looks_up_unscaled_rows
from inlay.targets.rule import rule
from inlay.targets.seen import pad_numbers

_BY_CONCAT = "use Concat"
_TILE_CHANNELS = 32
# In a table of fewer weights, the bytes saved are not worth the added noise and the two more operators.
LARGE_TABLE = 2**25


@rule("Pad", 'There is no "wrap" mode, and with 5 axes only "constant".', _BY_CONCAT, repair="pad")
def pad_mode(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    mode = attribute(node, "mode", "constant")
    if mode == "wrap" or (mode != "constant" and rank(operand(node)) == 5):
        return pad_numbers(node)
    return None


@rule(
    "Pad",
    "Padding only the end of one axis, and the end of another, can leave wrong values there.",
    _BY_CONCAT,
    effect="wrong",
    repair="pad",
)
def pad_at_the_ends(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    amounts = pad_amounts(node) or []
    if precision == "fp16" or attribute(node, "mode", "constant") != "constant" or len(amounts) < 3:
        return None
    padded_ends = [after for _, after in amounts if after > 0]
    if len(padded_ends) < 2:
        return None
    innermost = [amounts[-1]]
    if len(amounts) == 4:
        # Next to a convolution the provider moves the channels last, so either axis can be the innermost.
        innermost.append(amounts[1])
    for before, after in innermost:
        if before <= 0 < after:
            return pad_numbers(node)
    return None


@rule(
    "Pad",
    "Before v73, padding only the end of the channels leaves wrong values in the rest of their last tile.",
    _BY_CONCAT,
    effect="wrong",
    repair="pad",
)
def pad_within_a_tile(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    amounts = pad_amounts(node) or []
    if target.htp_arch >= 73 or attribute(node, "mode", "constant") != "constant" or len(amounts) < 3:
        return None
    # Next to a convolution the provider moves the channels last, so either axis can be the innermost.
    for axis in (1, -1):
        before, after = amounts[axis]
        if before <= 0 < after and dims(operand(node))[axis] % _TILE_CHANNELS:
            return pad_numbers(node)
    return None


@rule("Pad", 'In fp16, "edge" padding is wrong.', _BY_CONCAT, effect="wrong", repair="pad")
def edge_in_half(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "fp16" and attribute(node, "mode") == "edge" and is_float(operand(node)):
        return pad_numbers(node)
    return None


@rule(
    "ScatterElements ScatterND",
    "Scattered values can replace, and in most cases add or multiply.",
    "use Max or Min afterwards",
)
def scatter_reduction(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    reduction = attribute(node, "reduction", "none")
    if node.op_type == "ScatterND":
        taken = ["none", "add", "mul"]
    elif precision == "fp16":
        taken = ["none"]
    else:
        taken = ["none", "add", "mul", "max"]
    if reduction not in taken:
        return f'the reduction is "{reduction}"'
    return None


@rule("ScatterElements", "Quantized, the result can be wrong.", "use ScatterND", effect="wrong")
def scatter_elements(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_quantized = precision != "fp16" and is_float(operand(node))
    if is_quantized:
        return f"it scatters along axis {axis_of(node, 0)} of {spelled(dims(operand(node)))}"
    return None


@rule("TopK", "A negative axis must be -1.", "count the axis from the front", repair="rank")
def top_k_axis(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if attribute(node, "axis", -1) < -1:
        return f"the axis is {attribute(node, 'axis')}"
    return None


@rule("GatherND", "With constant indices it is a Slice or a Gather.", "use those", effect="slow", repair="gather_nd")
def constant_indices(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    indices = operand(node, 1)
    if indices.const_value is None:
        return None
    return f"they have shape {spelled(dims(indices))}"


@rule(
    "ScatterElements ScatterND",
    "With constant indices it is slices that are joined, or a Gather.",
    "use those",
    effect="slow",
    repair="scatter",
)
def constant_places(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return constant_indices.test(node, target, precision)


@rule(
    "Gather",
    "A table has one scale, so it needs two bytes a weight unless its rows are alike in size.",
    "give each row a scale of its own",
    effect="slow",
    repair="unit_rows",
)
def large_table(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    table = operand(node)
    if precision == "fp16" or table.const_value is None or table.const_value.size < LARGE_TABLE:
        return None
    if not looks_up_unscaled_rows(node):
        return None
    return f"it has the shape {spelled(dims(table))}"
