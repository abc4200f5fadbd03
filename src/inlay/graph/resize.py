"""Where a Resize node reads its input. NPUs follow TensorFlow, which has a few recipes where ONNX has dozens."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import resize_scales
from inlay.graph.values import attribute, dims, operand

RECIPES = ("asymmetric", "half_pixel", "align_corners")


def resize_modes(node: ir.Node) -> tuple[str, str, str]:
    """How the node interpolates, how it maps positions, and how it rounds them."""
    mode = attribute(node, "mode", "nearest")
    positions = attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    return mode, positions, rounding


def resize_axes(node: ir.Node) -> list[tuple[int, int, float]]:
    """For each axis, its size in the input, its size in the output, and its scale."""
    return list(zip(dims(operand(node)), dims(node.outputs[0]), resize_scales(node), strict=True))


def has_inexact_scale(node: ir.Node) -> bool:
    return any(abs(scale - output / size) > 1e-5 for size, output, scale in resize_axes(node))


def reads_the_same_pixels(node: ir.Node, recipe: str) -> bool:
    """Whether a nearest Resize equals TensorFlow's with "align_corners", "half_pixel" or neither."""
    _, positions, rounding = resize_modes(node)
    for size, output, scale in resize_axes(node):
        in_tensorflow = _tensorflow_pixels(size, output, recipe)
        in_onnx = _onnx_pixels(size, output, scale, positions, rounding)
        if not np.array_equal(in_tensorflow, in_onnx):
            return False
    return True


def tensorflow_recipe(node: ir.Node) -> str | None:
    """The recipe that gives the node's result, if the node resizes only the two spatial axes of an image."""
    mode, positions, _ = resize_modes(node)
    output_shape = dims(node.outputs[0])
    is_spatial = len(resize_axes(node)) == 4 and dims(operand(node))[:2] == output_shape[:2]
    if not is_spatial or attribute(node, "antialias", 0):
        return None

    # First find the recipe that maps positions as the node does, if there is one.
    namesake: str | None
    if positions in RECIPES:
        namesake = positions
    elif positions != "pytorch_half_pixel":
        return None
    elif min(output_shape[2:]) > 1:
        namesake = "half_pixel"
    else:
        namesake = None

    if mode == "nearest":
        for recipe in (namesake, *RECIPES):
            if recipe is not None and reads_the_same_pixels(node, recipe):
                return recipe
    elif mode == "linear" and (namesake == "align_corners" or not has_inexact_scale(node)):
        return namesake
    return None


def _tensorflow_pixels(size: int, output: int, recipe: str) -> Array:
    """The input pixel that TensorFlow reads for each output pixel."""
    pixels = np.arange(output)
    if recipe == "align_corners":
        return np.floor(pixels * (size - 1) / max(output - 1, 1) + 0.5)
    if recipe == "half_pixel":
        return np.floor((pixels + 0.5) * size / output)
    return np.floor(pixels * size / output)


def _onnx_pixels(size: int, output: int, scale: float, positions: str, rounding: str) -> Array:
    """The input pixel that ONNX reads for each output pixel."""
    pixels = np.arange(output)
    if positions == "align_corners":
        exact = pixels * (size - 1) / max(output - 1, 1)
    elif positions == "asymmetric":
        exact = pixels / scale
    else:
        exact = (pixels + 0.5) / scale - 0.5
    exact = exact.round(5)

    if rounding == "ceil":
        rounded = np.ceil(exact)
    elif rounding == "round_prefer_floor":
        rounded = np.ceil(exact - 0.5)
    elif rounding == "round_prefer_ceil":
        rounded = np.floor(exact + 0.5)
    else:
        rounded = np.floor(exact)
    return np.asarray(rounded.clip(0, size - 1))
