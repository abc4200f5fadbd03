"""The preprocessing of a model that states none: what the range of its input settles, or else a guess."""

import numpy as np

from inlay.graph.tensors import Integers, TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.processor_classes import IMAGENET, OPENAI

# Either end of a range may be off by this share of the range.
_RANGE_TOLERANCE = 0.03
_UNSTATED = Preprocessing(transparency="on_white", basis="range")
# These are the ways in which models take their pixels. No two give nearly the same range.
_CONVENTIONS = (
    _UNSTATED.model_copy(update={"mean": 0.0, "std": 1.0}),
    _UNSTATED.model_copy(update={"mean": 0.5, "std": 0.5}),
    _UNSTATED.model_copy(update={"scale": 1.0, "mean": 0.0, "std": 1.0}),
    _UNSTATED.model_copy(update={"scale": 1.0, "mean": 128.0, "std": 1.0}),
    _UNSTATED.model_copy(update={"mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]}),
    _UNSTATED.model_copy(update={"mean": OPENAI["image_mean"], "std": OPENAI["image_std"]}),
)


def unstated_preprocessing(spec: TensorSpec, calibrated: tuple[float, float] | None = None) -> Preprocessing:
    """`calibrated` is the range of the arrays that the user has prepared for this input, if there were any."""
    if spec.dtype == "uint8":
        return _UNSTATED
    guess = _UNSTATED.model_copy(update={"basis": "guess"})
    # Wider integers have a range that is symmetric about 0, whatever the values were.
    if spec.integers and np.dtype(spec.integers.dtype).itemsize == 1 and spec.integers.scale > 0:
        as_integers = _pixels_as_integers(spec.integers)
        convention = _convention_for(_range_of(as_integers))
        if convention is None:
            guess = as_integers.model_copy(update={"basis": "guess"})
        elif isinstance(convention.mean, tuple):  # The integers' one scale cannot give each channel its own mean.
            return convention
        else:
            return as_integers
    if calibrated:
        return _convention_for(calibrated) or guess
    return guess


def _pixels_as_integers(integers: Integers) -> Preprocessing:
    """Black is the least of the input's integers and white the greatest, so no level is rounded."""
    black = integers.scale * (np.iinfo(integers.dtype).min - integers.zero_point)
    return _UNSTATED.model_copy(update={"scale": integers.scale, "mean": abs(black), "std": 1.0})


def _convention_for(values: tuple[float, float]) -> Preprocessing | None:
    for convention in _CONVENTIONS:
        low, high = _range_of(convention)
        if max(abs(values[0] - low), abs(values[1] - high)) <= _RANGE_TOLERANCE * (high - low):
            return convention
    return None


def _range_of(how: Preprocessing) -> tuple[float, float]:
    black = -np.asarray(how.mean) / how.std
    white = (255 * how.scale - np.asarray(how.mean)) / how.std
    return float(black.min()), float(white.max())
