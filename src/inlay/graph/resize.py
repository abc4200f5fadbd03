"""Where a Resize node reads its input. NPUs follow TensorFlow, which has a few recipes where ONNX has dozens."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import resize_scales
from inlay.graph.values import attribute, dims, operand

RECIPES = ("asymmetric", "half_pixel", "align_corners")


def resize_modes(node: ir.Node) -> tuple[str, str, str]:
    return (
        attribute(node, "mode", "nearest"),
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )


def resize_axes(node: ir.Node) -> list[tuple[int, int, float]]:
    return list(zip(dims(operand(node)), dims(node.outputs[0]), resize_scales(node), strict=True))


def has_inexact_scale(node: ir.Node) -> bool:
    return any(abs(scale - output / size) > 1e-5 for size, output, scale in resize_axes(node))


def reads_the_same_pixels(node: ir.Node, recipe: str) -> bool:
    """Whether a nearest Resize equals TensorFlow's with "align_corners", "half_pixel" or neither."""
    _, positions, rounding = resize_modes(node)
    pairs = (
        (_tensorflow_pixels(*axis[:2], recipe), _onnx_pixels(*axis, positions, rounding)) for axis in resize_axes(node)
    )
    return all(np.array_equal(*pair) for pair in pairs)


def tensorflow_recipe(node: ir.Node) -> str | None:
    """The one that gives the node's result, on the two spatial axes of an image."""
    (mode, positions, _) = resize_modes(node)
    axes = resize_axes(node)
    is_spatial = len(axes) == 4 and all(size == output for size, output, _ in axes[:2])
    if not is_spatial or attribute(node, "antialias", 0) or positions not in (*RECIPES, "pytorch_half_pixel"):
        return None
    if positions == "pytorch_half_pixel":
        positions = "half_pixel" if min(output for _, output, _ in axes[2:]) > 1 else ""
    if mode == "nearest":
        return next((each for each in (positions, *RECIPES) if each and reads_the_same_pixels(node, each)), None)
    return (
        positions or None
        if mode == "linear" and (positions == "align_corners" or not has_inexact_scale(node))
        else None
    )


def _tensorflow_pixels(size: int, output: int, positions: str) -> Array:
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
