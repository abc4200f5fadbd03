"""How far a model that came quantized is from itself, once its roundings fall otherwise.

Two runtimes round a few values differently. Each layer spreads that, until the two are as far apart as the model's
own rounding noise allows. A change of the inputs by less than a step does the same, so no bundle can be held closer.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from inlay.component import Component, NoiseRatios
from inlay.graph.arrays import Array
from inlay.load.samples.dataset import Sample
from inlay.quantize.compare import Scorer

_MOST_SAMPLES = 32


def allow_own_noise(component: Component, samples: Iterable[Sample]) -> None:
    """Nothing is run until a score is low enough to ask."""
    if component.came_quantized and component.reference is not None:
        component.own_noise = functools.cache(functools.partial(_own_noise, component, samples))


def _own_noise(component: Component, samples: Iterable[Sample]) -> NoiseRatios:
    bits = min(encoding.bits for encoding in component.encodings.values())
    random = np.random.default_rng(0)
    # Each has a session of its own, as the model may keep state.
    run = component.open_reference()
    run_nudged = component.open_reference()
    scorer = Scorer(component)
    for sample in itertools.islice(samples, _MOST_SAMPLES):
        nudged = {name: _nudged(array, bits, random) for name, array in sample.items()}
        scorer.add(sample, run_nudged(nudged), run(sample))
    return scorer.mean_noise_ratios()


def _nudged(array: Array, bits: int, random: np.random.Generator) -> Array:
    """The input, moved by at most half a step, and rounded again if it is bytes. Indices stay as they are."""
    noise = random.uniform(-0.5, 0.5, array.shape)
    if array.dtype.kind == "f" and array.size:
        step = np.ptp(array) / 2**bits
        return np.asarray(array + step * noise, array.dtype)
    if array.dtype == np.uint8:
        # The bytes were themselves rounded from somewhere within their step.
        unrounded = array + random.uniform(-0.5, 0.5, array.shape)
        return np.asarray(np.rint(unrounded + noise).clip(0, 255), np.uint8)
    return array
