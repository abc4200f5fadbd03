"""Settle the options of an ONNX model's build, before any slow work."""

from __future__ import annotations

from typing import get_args

from inlay.errors import InputError
from inlay.load.recipe import Recipe
from inlay.results import Precision
from inlay.targets import Chip, Hexagon

EITHER_WIDTH: tuple[Precision, ...] = ("w8a8", "w8a16")
GIVE_DATA = "add --calibration with real samples: an .npz, a folder of .npy files, or a folder of images"


def check_options(recipe: Recipe, target: Chip) -> None:
    precisions = get_args(Precision)
    if recipe.backend != "npu":
        raise InputError(f'an ONNX model is built for the NPU, not for "{recipe.backend}".', "leave out --backend")
    if recipe.precision not in ("auto", *precisions):
        raise InputError(
            f'Inlay cannot build an ONNX model at precision "{recipe.precision}".', f"use auto, {', '.join(precisions)}"
        )
    if recipe.bits_per_weight is not None:
        raise InputError("a budget of bits is for language models.", "leave out --bits-per-weight")
    if recipe.context_length or recipe.prefill_length is not None:
        raise InputError("context and prefill lengths are for language models.", "fix an ONNX model's with --shape")
    if not isinstance(target, Hexagon):
        _check_micro_options(recipe, target.name)
    elif not target.fp16 and "fp16" in (recipe.precision, *(choice.precision for choice in recipe.nodes)):
        raise InputError(f"the NPU of {target.name} has no fp16.", f"use w8a16, and {GIVE_DATA}")


def _check_micro_options(recipe: Recipe, chip: str) -> None:
    if recipe.precision not in ("auto", "w8a8") or recipe.min_sqnr is not None:
        raise InputError(f"{chip} is built for at w8a8 only.", "leave out --precision and --min-sqnr")
    if recipe.nodes or recipe.cut.at:
        raise InputError(
            f"the compiler of {chip} takes one int8 file, and places each operator itself.",
            'leave [[nodes]] and the cut\'s "at" out of the recipe',
        )


def wanted_precisions(precision: str) -> tuple[Precision, ...]:
    """Given data, what a node may get."""
    return tuple(each for each in get_args(Precision) if each == precision) or EITHER_WIDTH


def precisions_without_data(precision: str, target: Hexagon) -> tuple[Precision, ...]:
    if precision in EITHER_WIDTH or not target.fp16:
        why = f"{precision} needs" if precision in EITHER_WIDTH else f"{target.name} has no fp16, and quantizing needs"
        other = ", or use --precision fp16" if target.fp16 else ""
        raise InputError(f"{why} calibration data, and none was given.", GIVE_DATA + other)
    return ("fp16",)
