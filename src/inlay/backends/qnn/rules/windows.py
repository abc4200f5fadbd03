"""Convolutions and pools."""

import math

import numpy as np
import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.operators import windows
from inlay.graph.tensors import spelled
from inlay.graph.values import GIVEN_WEIGHT, attribute, constant, dims, is_used, operand, rank
from inlay.results import Precision
from inlay.targets.rule import rule
from inlay.targets.seen import is_dilated, window_numbers

_POOLS = "AveragePool LpPool"
_AS_CONV = "use a depthwise Conv"
_TILE_ROWS = 8
# One scale for channels that are this far apart costs the quiet one two of its eight bits.
_UNLIKE_CHANNELS = 4


def _drops_a_window(node: ir.Node) -> bool:
    """ONNX drops a last window that would start in the padding, and the provider does not."""
    if not attribute(node, "ceil_mode", 0):
        return False
    for axis in windows(node):
        padded_size = axis.size + axis.before + axis.after
        window_count = math.ceil((padded_size - axis.span) / axis.stride) + 1
        if window_count != axis.output:
            return True
    return False


def _skips_the_end(node: ir.Node) -> bool:
    """SAME padding would be negative, and the provider holds it unsigned."""
    if not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    for axis in windows(node):
        last_window_end = (axis.output - 1) * axis.stride + axis.span
        if last_window_end < axis.size:
            return True
    return False


@rule(
    "Conv",
    "A dilated kernel cannot also have a stride, if it is depthwise or 3-D.",
    "fill its gaps with zeros",
    effect="fails",
    repair="dilation",
)
def dilated_stride(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    axes = windows(node)
    outputs, inputs = dims(operand(node, 1))[:2]
    is_depthwise = inputs == 1 and outputs == attribute(node, "group", 1)
    is_exception = precision != "fp16" and len(axes) == 2 and all(axis.stride == axis.dilation == 2 for axis in axes)
    is_strided = any(axis.stride > 1 for axis in axes[-2:]) and not is_exception
    if is_dilated(node) and is_strided and (is_depthwise or len(axes) == 3):
        return window_numbers(node)
    return None


@rule("Conv", "In fp16, one channel with a stride of 3 comes out wrong.", "quantize it", effect="wrong")
def single_channel_stride(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    is_single = precision == "fp16" and dims(operand(node, 1))[:2] == (1, 1)
    if is_single and 3 in attribute(node, "strides", ()):
        return window_numbers(node)
    return None


@rule(
    "Conv",
    "SAME padding that leaves the input's end unread aborts the compiler.",
    "give pads",
    effect="fails",
    repair="explicit_pads",
)
def unread_end(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if _skips_the_end(node):
        return window_numbers(node)
    return None


@rule(
    "Conv",
    "The HTP works on tiles of 8 rows, so a long 1-D signal, which is one row, overflows its fast memory.",
    "fold it into rows",
    effect="slow",
    repair="fold_rows",
)
def one_long_row(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    output_shape = dims(node.outputs[0])
    largest = max(dims(operand(node)), output_shape, key=math.prod)
    if len(largest) != 3 or output_shape[2] < 256:
        return None
    value_bytes = 1 if precision == "w8a8" else 2
    tiled_bytes = math.prod(largest[1:]) * _TILE_ROWS * value_bytes
    vtcm_bytes = target.vtcm_mb * 10**6
    if tiled_bytes >= vtcm_bytes / 2:
        return f"{spelled(largest)} takes {tiled_bytes / 1e6:.0f} MB of {target.vtcm_mb}"
    return None


@rule("ConvTranspose", "Dilations must be 1.", "fill the kernel's gaps with zeros", repair="dilation")
def dilated_transpose(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if is_dilated(node):
        return window_numbers(node)
    return None


@rule(
    "ConvTranspose",
    "In 3-D the result can be wrong.",
    "insert zeros, and use a Conv",
    effect="wrong",
    repair="conv_transpose",
)
def transpose_in_3d(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if len(windows(node)) == 3:
        return window_numbers(node)
    return None


@rule(
    "ConvTranspose",
    "With a stride of 3 or more, output padding can give a wrong result.",
    transpose_in_3d.advice,
    effect="wrong",
    repair="conv_transpose",
)
def output_padding(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for axis, padding in zip(windows(node), attribute(node, "output_padding", ()), strict=False):
        if axis.stride > 2 and padding:
            return window_numbers(node)
    return None


@rule(
    "ConvTranspose",
    "With an output_shape the result can be wrong.",
    "give pads in its place",
    effect="wrong",
    repair="conv_transpose",
)
def given_output_shape(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    shape = attribute(node, "output_shape")
    if shape:
        return f"it is {list(shape)}"
    return None


@rule(
    "ConvTranspose",
    "With groups, all its weights have one scale, which loses those of the quiet channels.",
    transpose_in_3d.advice,
    effect="slow",
    repair="conv_transpose",
)
def unlike_groups(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    groups = attribute(node, "group", 1)
    weight = constant(node.inputs[1])
    if precision == "fp16" or groups == 1 or weight is None or GIVEN_WEIGHT in operand(node, 1).meta:
        return None
    by_output = np.abs(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1)
    peaks = by_output.max(axis=(1, 3))
    spread = peaks.max() / peaks[peaks > 0].min(initial=np.inf)
    if spread > _UNLIKE_CHANNELS:
        return f"the loudest has {spread:,.0f} times the weights of the quietest"
    return None


@rule("Conv ConvTranspose", "There may be 3 spatial axes at most.", "merge some of them")
def spatial_axes(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if len(windows(node)) > 3:
        return window_numbers(node)
    return None


@rule("MaxPool", "It must be 1-D or 2-D, with dilations of 1.", "pool each axis in turn", repair="max_pool")
def plain_max_pool(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if is_dilated(node) or len(windows(node)) > 2:
        return window_numbers(node)
    return None


@rule("MaxPool", "The places of the maxima cannot be an output.", "use ArgMax, or do without them")
def max_pool_indices(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    for value in node.outputs[1:]:
        if is_used(value):
            return f'"{value.name}" is used'
    return None


@rule(
    "MaxPool",
    "With ceil_mode, the last window must start inside the input.",
    "pad by hand",
    effect="fails",
    repair="max_pool",
)
def max_pool_windows(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if _drops_a_window(node):
        return window_numbers(node)
    return None


@rule(_POOLS, max_pool_windows.sentence, _AS_CONV, effect="fails", repair="average_pool")
def pool_windows(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if _drops_a_window(node):
        return window_numbers(node)
    return None


@rule(_POOLS, "Dilations must be 1.", _AS_CONV, repair="average_pool")
def dilated_pool(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if is_dilated(node):
        return window_numbers(node)
    return None


@rule("LpPool", "It must be 1-D or 2-D, with p of 2 and no ceil_mode.", _AS_CONV, repair="average_pool")
def plain_lp_pool(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if len(windows(node)) > 2 or attribute(node, "ceil_mode", 0) or attribute(node, "p", 2) != 2:
        return window_numbers(node)
    return None


@rule(
    _POOLS,
    "A last window that overhangs the padded input gives a wrong result.",
    _AS_CONV,
    effect="wrong",
    repair="average_pool",
)
def overhanging_window(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    overhangs = any(axis.needed_after > axis.after for axis in windows(node))
    if overhangs or _skips_the_end(node):
        return window_numbers(node)
    return None


@rule(
    _POOLS,
    "Padding can give a wrong result, unless it centres an odd kernel on every axis.",
    _AS_CONV,
    effect="wrong",
    repair="average_pool",
)
def uneven_padding(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    axes = windows(node)
    counts_padding = attribute(node, "count_include_pad", 0)
    is_centred = all(2 * axis.before + 1 == 2 * axis.after + 1 == axis.kernel for axis in axes)
    if node.op_type == "LpPool" or len(axes) == 3 or (precision == "fp16" and not is_centred):
        can_be_wrong = any(axis.before or axis.needed_after for axis in axes)
    elif counts_padding:
        can_be_wrong = any(axis.before and axis.kernel <= axis.stride for axis in axes)
    else:
        can_be_wrong = len(axes) == 2 and not is_centred and any(axis.before for axis in axes)
    if can_be_wrong:
        return window_numbers(node)
    return None


@rule("GridSample", "It must be 2-D, and linear or nearest.", "use linear sampling")
def grid_mode(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    mode = attribute(node, "mode", "linear")
    count = rank(operand(node)) - 2
    if mode == "cubic" or count != 2:
        return f"it is {count}-D and {mode}"
    return None


@rule("RoiAlign", "Only averaging is taken.", 'use mode "avg"')
def roi_mode(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if attribute(node, "mode") == "max":
        return 'the mode is "max"'
    return None


@rule("RoiAlign", "With no fixed sampling ratio, the result can be wrong.", "set sampling_ratio", effect="wrong")
def roi_sampling(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if not attribute(node, "sampling_ratio", 0) and precision != "fp16":
        return "sampling_ratio is 0"
    return None
