"""Resize, for which the HTP has a few fixed recipes where ONNX has dozens."""

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.resize import has_inexact_scale, reads_the_same_pixels, resize_axes, resize_modes
from inlay.graph.values import attribute, operand, rank
from inlay.results import Precision
from inlay.targets.rule import rule
from inlay.targets.seen import resize_numbers

_POSITIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_SIMPLER = "use linear half_pixel resizing, to given sizes"


@rule("Resize", "There is no antialiasing.", "export it with antialias off", repair="resize")
def antialias(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if attribute(node, "antialias", 0):
        return f"antialias is 1, and {resize_numbers(node)}"
    return None


@rule(
    "Resize", "Only some modes are taken, on the spatial axes of a tensor with 3 to 5 axes.", _SIMPLER, repair="resize"
)
def resize_forms(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    mode, positions, rounding = resize_modes(node)
    axes = resize_axes(node)
    if mode == "cubic":
        is_taken = len(axes) == 4 and not has_inexact_scale(node)
    elif mode == "nearest" and len(axes) == 4:
        is_taken = positions != "asymmetric" or rounding not in ("ceil", "round_prefer_floor")
    else:
        is_floor = rounding == "floor" and positions != "pytorch_half_pixel"
        is_aligned_ceil = rounding == "round_prefer_ceil" and positions == "align_corners"
        is_taken = mode == "linear" or is_floor or is_aligned_ceil
    is_spatial = len(axes) >= 3 and all(size == output for size, output, _ in axes[:2])
    if is_taken and is_spatial and positions in _POSITIONS:
        return None
    return resize_numbers(node)


@rule(
    "Resize",
    "The HTP works out positions from the sizes alone, and rounds them its own way, so it can read other pixels.",
    _SIMPLER,
    effect="wrong",
    repair="resize",
)
def resize_positions(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    mode, positions, rounding = resize_modes(node)
    if mode == "nearest" and rank(operand(node)) == 4:
        differs = not reads_the_same_pixels(node, positions)
    elif mode == "nearest":
        differs = has_inexact_scale(node) or (positions != "asymmetric" and rounding == "floor")
    elif mode == "cubic" and positions == "align_corners":
        differs = True
    else:
        differs = (has_inexact_scale(node) and positions != "align_corners") or attribute(node, "exclude_outside", 0)
    if differs or rank(operand(node)) == 5:
        return resize_numbers(node)
    return None
