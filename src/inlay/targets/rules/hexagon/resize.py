"""Resize, for which the HTP has a few fixed recipes where ONNX has dozens."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import (
    resize_scales,
)
from inlay.graph.tensors import spelled
from inlay.graph.values import (
    attribute,
    dims,
    operand,
    rank,
)
from inlay.results import Precision
from inlay.targets.rules.rule import rule
from inlay.targets.spec import Target

_POSITIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_SIMPLER = "use linear half_pixel resizing, to given sizes"


def _modes(node: ir.Node) -> tuple[str, str, str]:
    return (
        attribute(node, "mode", "nearest"),
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )


def _described(node: ir.Node) -> str:
    mode, positions, rounding = _modes(node)
    how = f"{mode}, {positions}" + (f", {rounding}" if mode == "nearest" else "")
    return f"it is {how}, from {spelled(dims(operand(node)))} to {spelled(dims(node.outputs[0]))}"


def _axes(node: ir.Node) -> list[tuple[int, int, float]]:
    return list(zip(dims(operand(node)), dims(node.outputs[0]), resize_scales(node), strict=True))


def _has_inexact_scale(node: ir.Node) -> bool:
    return any(abs(scale - output / size) > 1e-5 for size, output, scale in _axes(node))


@rule("Resize", "There is no antialiasing.", "export it with antialias off", repair="resize")
def antialias(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"antialias is 1, and {_described(node)}" if attribute(node, "antialias", 0) else None


@rule(
    "Resize", "Only some modes are taken, on the spatial axes of a tensor with 3 to 5 axes.", _SIMPLER, repair="resize"
)
def resize_modes(node: ir.Node, target: Target, precision: Precision) -> str | None:
    (mode, positions, rounding), axes = _modes(node), _axes(node)
    if mode == "cubic":
        is_taken = len(axes) == 4 and not _has_inexact_scale(node)
    elif mode == "nearest" and len(axes) == 4:
        is_taken = positions != "asymmetric" or rounding not in ("ceil", "round_prefer_floor")
    else:
        is_floor = rounding == "floor" and positions != "pytorch_half_pixel"
        is_taken = mode == "linear" or is_floor or (rounding, positions) == ("round_prefer_ceil", "align_corners")
    is_spatial = len(axes) >= 3 and all(size == output for size, output, _ in axes[:2])
    return None if is_taken and is_spatial and positions in _POSITIONS else _described(node)


@rule(
    "Resize",
    "The HTP works out positions from the sizes alone, and rounds them its own way, so it can read other pixels.",
    _SIMPLER,
    effect="wrong",
    repair="resize",
)
def resize_positions(node: ir.Node, target: Target, precision: Precision) -> str | None:
    mode, positions, rounding = _modes(node)
    if mode == "nearest" and rank(operand(node)) == 4:
        differs = any(
            (_htp_pixels(*axis[:2], positions) != _onnx_pixels(*axis, positions, rounding)).any()
            for axis in _axes(node)
        )
    elif mode == "nearest":
        differs = _has_inexact_scale(node) or (positions != "asymmetric" and rounding == "floor")
    elif mode == "cubic" and positions == "align_corners":
        differs = True
    else:
        differs = (_has_inexact_scale(node) and positions != "align_corners") or attribute(node, "exclude_outside", 0)
    return _described(node) if differs or rank(operand(node)) == 5 else None


def _htp_pixels(size: int, output: int, positions: str) -> Array:
    places = np.arange(output)
    if positions == "align_corners":
        return np.floor(places * (size - 1) / max(output - 1, 1) + 0.5)
    return np.floor((places + 0.5 * (positions == "half_pixel")) * size / output)


def _onnx_pixels(size: int, output: int, scale: float, positions: str, rounding: str) -> Array:
    places = np.arange(output)
    if positions == "align_corners":
        exact = places * (size - 1) / max(output - 1, 1)
    else:
        exact = places / scale if positions == "asymmetric" else (places + 0.5) / scale - 0.5
    exact = exact.round(5)
    upwards = {
        "ceil": np.ceil(exact),
        "round_prefer_floor": np.ceil(exact - 0.5),
        "round_prefer_ceil": np.floor(exact + 0.5),
    }
    return np.asarray(upwards.get(rounding, np.floor(exact)).clip(0, size - 1))
