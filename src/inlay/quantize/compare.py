"""Score a component's outputs against the float model's: sample by sample, and part by part."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self, SupportsFloat

import numpy as np

from inlay.component import Component, NoiseRatios
from inlay.graph.arrays import Array
from inlay.graph.closeness import Closeness, decibels
from inlay.load.samples.dataset import Sample
from inlay.results import OutputScore

# An emulator differs from the reference CPU when it is this much further from float, and is not close anyway.
MARGIN_DB = 8.0
CLOSE_DB = 30.0
# An error that is this near to the source's own noise is that noise, unless so little is left that nothing is proved.
_SAME_NOISE_DB = 3.0
_ONLY_NOISE_DB = 3.0
# This stands for the size of a bounded output, such as a probability, when the samples are made up.
_USUAL_BOUNDED = 0.5
# This stands for the size of an output that is zero for every real sample.
_USUAL_ZERO = 1e-3


class _Powers(NamedTuple):
    """The mean squares of one sample's expected values, and of their errors."""

    signal: float
    noise: float


def differs_from_reference(emulated: OutputScore, reference: OutputScore, close_db: float | None) -> bool:
    if emulated.own_noise_db is not None:
        return False
    return emulated.sqnr_db < min(reference.sqnr_db - MARGIN_DB, close_db or CLOSE_DB)


class Scorer:
    """A sample's error counts against its own size, or against the part's usual size if that is larger. So a loud
    sample hides no quiet one, and a sample whose result is near zero raises no alarm."""

    def __init__(self, component: Component, outputs: Iterable[str] | None = None, *, made_up: bool = False) -> None:
        self._component = component
        self._is_made_up = made_up
        self._misshapen: Counter[str] = Counter()
        if not outputs:
            outputs = [spec.name for spec in component.outputs]
        self._pooled = {name: Closeness() for name in outputs}
        # Each sample's powers are kept by output and then by part. An output of one piece has the part None.
        self._powers: dict[str, dict[str | None, list[_Powers]]] = {name: {} for name in self._pooled}

    def add(self, inputs: Sample, ours: Sample, expected: Sample) -> None:
        measure = self._component.measure
        if measure:
            ours = dict(measure.without_noise(ours, expected))
        for name in self._pooled:
            self._add_output(name, inputs, ours[name], expected[name])

    def add_all(self, inputs: Iterable[Sample], ours: Iterable[Sample], expected: Iterable[Sample]) -> Self:
        for sample, our_outputs, expected_outputs in zip(inputs, ours, expected, strict=False):
            self.add(sample, our_outputs, expected_outputs)
        return self

    def scores(self, usual_sizes_from: Scorer | None = None) -> list[OutputScore]:
        """A score for each output. With few samples, another scorer that saw more can say what is usual."""
        scores = []
        for name in self._pooled:
            usual_powers = (usual_sizes_from or self)._usual_powers(name)
            scores.append(self._score(name, usual_powers))
        return scores

    def mean_noise_ratios(self) -> NoiseRatios:
        means = {}
        for name in self._pooled:
            noise_ratios = self._noise_ratios(name, self._usual_powers(name))
            means[name] = {part: float(ratios.mean()) for part, ratios in noise_ratios.items()}
        return means

    def _add_output(self, name: str, inputs: Sample, ours: Array, expected: Array) -> None:
        parts: Mapping[str | None, Array | bool] = self._component.parts.get(name) or {None: True}  # type: ignore[assignment]
        pooled = self._pooled[name]
        powers = self._powers[name]
        if ours.shape != expected.shape:
            pooled.add(ours, expected)
            self._misshapen[name] += 1
            for part in parts:
                powers.setdefault(part, []).append(_Powers(0.0, math.nan))
            return

        real_positions = _real_positions(inputs, expected.shape)
        if real_positions is None:
            pooled.add(ours, expected)
        else:
            pooled.add(ours[real_positions], expected[real_positions])
        is_real = unmasked_values(inputs, expected.shape)
        for part, is_in_part in parts.items():
            counted = is_real & is_in_part
            powers.setdefault(part, []).append(_powers(ours[counted], expected[counted]))

    def _score(self, name: str, usual_powers: Mapping[str | None, float]) -> OutputScore:
        """The output is scored by its worst part."""
        noise_ratios = self._noise_ratios(name, usual_powers)
        worst_part = max(noise_ratios, key=lambda part: noise_ratios[part].mean())
        ratios = noise_ratios[worst_part]
        return OutputScore(
            name=name,
            sqnr_db=_sqnr_db(np.mean(ratios)),
            cosine=self._pooled[name].cosine,
            top1=self._pooled[name].top1,
            graph=self._component.name,
            part=worst_part,
            median_sample_db=_sqnr_db(np.median(ratios)),
            worst_sample_db=_sqnr_db(np.max(ratios)),
            worst_sample=int(ratios.argmax()),
            misshapen_samples=self._misshapen[name],
            own_noise_db=self._own_noise_db(name, noise_ratios, worst_part),
        )

    def _noise_ratios(self, name: str, usual_powers: Mapping[str | None, float]) -> dict[str | None, Array]:
        """For each part, a ratio for each sample."""
        noise_ratios = {}
        for part, powers in self._powers[name].items():
            signal, noise = np.transpose(powers)
            noise_ratios[part] = np.nan_to_num(noise / np.maximum(signal, usual_powers[part]), nan=1.0)
        return noise_ratios

    def _own_noise_db(
        self, name: str, noise_ratios: Mapping[str | None, Array], worst_part: str | None
    ) -> float | None:
        """The SQNR that the source's own rounding leaves of the worst part, if it explains the error of every part."""
        measure_own_noise = self._component.own_noise
        poor = {part: ratios for part, ratios in noise_ratios.items() if _sqnr_db(ratios.mean()) < CLOSE_DB}
        if measure_own_noise is None or not poor or self._misshapen[name]:
            return None
        own = measure_own_noise()[name]
        for part, ratios in poor.items():
            # A few samples are a rougher measure than many.
            allowed = _sqnr_db(own[part]) - _SAME_NOISE_DB * (1 + 1 / len(ratios))
            if _sqnr_db(ratios.mean()) < max(allowed, _ONLY_NOISE_DB):
                return None
        return _sqnr_db(own[worst_part])

    def _usual_powers(self, name: str) -> dict[str | None, float]:
        """Each part's median power, where it is not zero. A part that is always zero takes the least of the others'."""
        # Given noise, a detector finds nothing and a vocoder is silent.
        if self._is_made_up and name in self._component.bounded:
            return dict.fromkeys(self._powers[name], _USUAL_BOUNDED**2)

        medians = {}
        for part, powers in self._powers[name].items():
            signals = [power.signal for power in powers if power.signal]
            if signals:
                medians[part] = statistics.median(signals)
        if medians:
            least = min(medians.values())
        elif self._is_made_up:
            least = 1.0
        else:
            least = _USUAL_ZERO**2
        usual = {part: medians.get(part, least) for part in self._powers[name]}
        if self._is_made_up:
            usual |= {part: _USUAL_BOUNDED**2 for part in usual if part in self._component.bounded}
        return usual


def _sqnr_db(noise_ratio: SupportsFloat) -> float:
    return round(decibels(1, float(noise_ratio)), 2)


def _powers(ours: Array, expected: Array) -> _Powers:
    if not expected.size:
        return _Powers(0.0, 0.0)
    is_boolean = expected.dtype.kind == "b"
    is_index = expected.dtype.kind in "iu" and expected.itemsize >= 4
    if is_boolean or is_index:
        # One index is no nearer to another for being its neighbour.
        return _Powers(1.0, float(np.mean(ours != expected)))
    closeness = Closeness()
    closeness.add(ours, expected)
    return _Powers(closeness.signal / expected.size, closeness.noise / expected.size)


def unmasked_values(inputs: Sample, shape: tuple[int, ...]) -> Array:
    """Whether each value of a tensor of this shape is at a real position, and not at padding."""
    real = _real_positions(inputs, shape)
    if real is None:
        return np.broadcast_to(True, shape)
    trailing_axes = (1,) * (len(shape) - real.ndim)
    return np.broadcast_to(real.reshape(real.shape + trailing_axes), shape)


def _real_positions(inputs: Sample, shape: tuple[int, ...]) -> Array | None:
    """Which [batch, position] of an output of this shape are real, if an attention mask among the inputs says."""
    for name, mask in inputs.items():
        fits = "mask" in name.lower() and mask.ndim == 2 and mask.shape == shape[:2]
        if not fits or not np.isin(mask, (0, 1)).all():
            continue
        # An attention mask marks the real positions, and PyTorch's padding mask the others.
        real_value = 0 if "pad" in name.lower() else 1
        real: Array = mask == real_value
        if real.any() and _is_padded_at_the_ends(real):
            return real
        return None
    return None


def _is_padded_at_the_ends(real: Array) -> bool:
    """Padding lies at one end of each row. Any other mask, such as one for inpainting, hides nothing from the score."""
    changes = np.count_nonzero(real[:, 1:] != real[:, :-1], axis=1)
    return bool((changes <= 1).all())
