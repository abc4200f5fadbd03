"""What both of the Neutron converter's flows have in common."""

import math
import sys

import onnx_ir as ir

from inlay.backends.micro.rules import no_blocks
from inlay.backends.neutron.spec import Neutron
from inlay.graph.layout import held_shape, is_fully_connected
from inlay.graph.operators import RESHAPES, data_tensors, is_depthwise, slice_spans, windows
from inlay.graph.resize import resize_axes, tensorflow_recipe
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, dims, operands, rank
from inlay.results import Precision
from inlay.targets.gates import IN_OTHERS
from inlay.targets.rule import rule, rules_in
from inlay.targets.seen import shapes, window_numbers

IN_BOTH = RESHAPES | {
    *("Abs", "Add", "AveragePool", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "DequantizeLinear", "Gemm"),
    *("GlobalAveragePool", "LeakyRelu", "MatMul", "MaxPool", "Mul", "Neg", "PRelu", "Pad", "QuantizeLinear"),
    *("ReduceMean", "Relu", "Resize", "Sigmoid", "Slice", "Softmax", "Split", "Sub", "Tanh", "Transpose"),
}
ONLY_IN_THE_NEW = {
    "Exp",
    "GlobalMaxPool",
    "HardSwish",
    "Log",
    "Max",
    "Min",
    "Pow",
    "ReduceMax",
    "ReduceMin",
    "ReduceSum",
}


def channels(value: ir.Value) -> int:
    """The last axis, as the tensor lies in memory."""
    shape = held_shape(value)
    if not shape:
        return 1
    return shape[-1]


def scales(node: ir.Node) -> list[float]:
    """How many times a Resize grows the height and the width, or with its corners aligned, the gaps between pixels."""
    factors = []
    for size, output, _ in resize_axes(node)[2:]:
        if tensorflow_recipe(node) != "align_corners":
            factors.append(output / size)
        elif size > 1:
            factors.append((output - 1) / (size - 1))
        else:
            factors.append(math.inf)
    return factors


@rule((), "Neutron has no such operator in this flow of the converter.", IN_OTHERS)
def neutron_operator(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if node.op_type in IN_BOTH or (target.has_new_flow and node.op_type in ONLY_IN_THE_NEW):
        return None
    if node.op_type in no_gather.operators | no_blocks.operators:  # These have rules that name a repair.
        return None
    return f"it is {node.op_type}, and the converter is {target.converter_version}"


@rule("Gather", "Neutron does not gather.", "use slices", repair="gather")
def no_gather(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return shapes(node)


@rule(
    "Conv", "There must be one group, or one for each channel with as many outputs.", "split it", repair="split_groups"
)
def groups(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    count = attribute(node, "group", 1)
    if count == 1 or is_depthwise(node):
        return None
    return f"{dims(node.outputs[0])[1]} outputs are in {count} groups"


@rule("MaxPool", "There is no ceil mode.", "pad its input", repair="explicit_pads")
def no_ceil_mode(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if any(axis.needed_after > axis.after for axis in windows(node)):
        return window_numbers(node)
    return None


@rule("AveragePool", no_ceil_mode.sentence, "use a depthwise Conv", repair="average_pool")
def no_ceil_mean(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    return no_ceil_mode.test(node, target, precision)


@rule("MatMul", "A product of two activations must have 3 axes.", "merge its batch axes", repair="three_axes")
def batched_product(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    if is_fully_connected(node):
        return None
    left, right = operands(node)
    if rank(left) == 3 and rank(right) == 3 and dims(left)[0] == dims(right)[0]:
        return None
    return shapes(node)


@rule("Slice", "Steps must be 1.", "use a strided depthwise Conv")
def unit_steps(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    spans = slice_spans(node) or {}
    steps = [span.step for span in spans.values()]
    if set(steps) <= {1}:
        return None
    return f"they are {spelled(steps)}"


@rule(RESHAPES, "A reshape may have 7 axes at most.", "merge some of them", repair="rank")
def reshape_axes(node: ir.Node, target: Neutron, precision: Precision) -> str | None:
    widest = max(data_tensors(node), key=rank)
    if rank(widest) > 7:
        return f"it has {spelled(dims(widest))}"
    return None


SHARED = rules_in(sys.modules[__name__])
