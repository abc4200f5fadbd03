"""Score a component's outputs against the float model's: sample by sample, and part by part."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.graph.closeness import Closeness, decibels
from inlay.load.samples.dataset import Sample
from inlay.program import Component
from inlay.results import OutputScore

# An emulator differs from the reference CPU when it is this much further from float, and is not close anyway.
MARGIN_DB = 8.0
CLOSE_DB = 30.0
_USUAL_SQUASHED = 0.5
_USUAL_ZERO = 1e-3  # stands for the size of an output that is zero for every real sample


def differs_from_reference(emulated: OutputScore, reference: OutputScore, close_db: float | None) -> bool:
    return emulated.sqnr_db < min(reference.sqnr_db - MARGIN_DB, close_db or CLOSE_DB)


class Scorer:
    """A sample's error counts against its own size, or against the part's usual size if that is larger. So a loud
    sample hides no quiet one, and a sample whose result is near zero raises no alarm."""

    def __init__(self, component: Component, outputs: Iterable[str] | None = None, *, made_up: bool = False) -> None:
        self._component = component
        self._is_made_up = made_up
        self._misshapen: Counter[str] = Counter()
        self._pooled = {name: Closeness() for name in outputs or (spec.name for spec in component.outputs)}
        # By output and part, each sample's mean square of the expected values, and of the error.
        self._powers: dict[str, dict[str | None, list[tuple[float, float]]]] = {name: {} for name in self._pooled}

    def add(self, inputs: Sample, ours: Sample, expected: Sample) -> None:
        if measure := self._component.measure:
            ours = dict(measure.without_noise(ours, expected))
        for name, pooled in self._pooled.items():
            parts: Mapping[str | None, Array | bool] = self._component.parts.get(name) or {None: True}  # type: ignore[assignment]
            mine = ours[name]
            theirs = expected[name]
            if mine.shape != theirs.shape:
                pooled.add(mine, theirs)
                self._misshapen[name] += 1
                powers = dict.fromkeys(parts, (0.0, math.nan))
            else:
                counted = _unmasked(inputs, theirs.shape)
                pooled.add(*((each if counted is True else each[counted]) for each in (mine, theirs)))
                kept = unmasked_values(inputs, theirs.shape)
                powers = {part: _powers(mine[kept & where], theirs[kept & where]) for part, where in parts.items()}
            for part, pair in powers.items():
                self._powers[name].setdefault(part, []).append(pair)

    def add_all(self, inputs: Iterable[Sample], ours: Iterable[Sample], expected: Iterable[Sample]) -> Self:
        for each in zip(inputs, ours, expected, strict=False):
            self.add(*each)
        return self

    def scores(self, usual_sizes_from: Scorer | None = None) -> list[OutputScore]:
        """A score for each output. With few samples, another scorer that saw more can say what is usual."""
        scores = []
        for name, pooled in self._pooled.items():
            usual = (usual_sizes_from or self)._usual_powers(name)
            ratios = {}  # of each sample's error to its signal
            for part, pairs in self._powers[name].items():
                signal, noise = np.transpose(pairs)
                ratios[part] = np.nan_to_num(noise / np.maximum(signal, usual[part]), nan=1.0)
            part = max(ratios, key=lambda each: ratios[each].mean())
            mean, median, most = (round(decibels(1, float(of(ratios[part]))), 2) for of in (np.mean, np.median, np.max))
            worst = int(ratios[part].argmax())
            scores.append(
                OutputScore(
                    name,
                    mean,
                    pooled.cosine,
                    pooled.top1,
                    self._component.name,
                    part,
                    median,
                    most,
                    worst,
                    self._misshapen[name],
                )
            )
        return scores

    def _usual_powers(self, name: str) -> dict[str | None, float]:
        """Each part's median power, where it is not zero. A part that is always zero takes the least of the others'."""
        if (
            self._is_made_up and name in self._component.squashed
        ):  # For noise, a detector finds nothing and a vocoder is silent.
            return dict.fromkeys(self._powers[name], _USUAL_SQUASHED**2)
        signals = {part: [signal for signal, _ in pairs if signal] for part, pairs in self._powers[name].items()}
        usual = {part: statistics.median(each) for part, each in signals.items() if each}
        least = min(usual.values(), default=1.0 if self._is_made_up else _USUAL_ZERO**2)
        return {part: usual.get(part, least) for part in signals}


def _powers(ours: Array, expected: Array) -> tuple[float, float]:
    if not expected.size:
        return 0.0, 0.0
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize >= 4):
        return 1.0, float(np.mean(ours != expected))  # One index is no nearer to another for being its neighbour.
    closeness = Closeness()
    closeness.add(ours, expected)
    return closeness.signal / expected.size, closeness.noise / expected.size


def unmasked_values(inputs: Sample, shape: tuple[int, ...]) -> Array:
    """Whether each value of a tensor of this shape is at a real position, and not at padding."""
    real = _unmasked(inputs, shape)
    return np.broadcast_to(np.reshape(real, np.shape(real) + (1,) * (len(shape) - np.ndim(real))), shape)


def _unmasked(inputs: Sample, shape: tuple[int, ...]) -> Array | bool:
    """Which [batch, position] of an output of this shape are real, by an attention mask among the inputs, or True."""
    for name, mask in inputs.items():
        if "mask" in name.lower() and mask.ndim == 2 and mask.shape == shape[:2] and np.isin(mask, (0, 1)).all():
            # An attention mask marks the real positions, and PyTorch's padding mask the others.
            real: Array = mask == (0 if "pad" in name.lower() else 1)
            return real if real.any() and _is_padded_at_the_ends(real) else True
    return True


def _is_padded_at_the_ends(real: Array) -> bool:
    """Padding lies at one end of each row. Any other mask, such as one for inpainting, hides nothing from the score."""
    changes = np.count_nonzero(real[:, 1:] != real[:, :-1], axis=1)
    return bool((changes <= 1).all())
