"""Give each graph its samples, and measure its tensors on them."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from inlay import progress
from inlay.bundle.manifest import Calibration
from inlay.graph.tensors import TensorSpec
from inlay.graph.values import is_float, name_of, results
from inlay.load.images import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples import MisfitError, Sample, Samples, open_samples
from inlay.pipeline.network.variants import Variant
from inlay.quantize.calibrate import Range, RangeObserver
from inlay.quantize.encodings import with_headroom
from inlay.rewrite.masks import TAME_DEPTH

# exp(-20) is far below one step of a 16-bit probability, even summed over a long row.
_MASK_MARGIN = 20.0
_FEW_SAMPLES = 8


def find_samples(variants: Sequence[Variant], recipe: Recipe, warnings: list[str]) -> dict[str, Samples]:
    """Each source serves every graph that it fits. A graph with none borrows from the same model at another shape."""
    fitting: dict[str, list[Samples]] = {variant.name: [] for variant in variants}
    misfits: dict[str, MisfitError] = {}
    for source in recipe.calibration:
        errors = []
        for variant in variants:
            try:
                fitting[variant.name].append(open_samples(source, variant.inputs, recipe.images or Preprocessing()))
            except MisfitError as error:
                errors.append(error)
                misfits.setdefault(variant.name, error)
        if len(errors) == len(variants):
            raise errors[0]
    found = {name: _joined(sources) for name, sources in fitting.items() if sources}
    for variant in variants if recipe.calibration else ():
        if variant.name not in found:
            sibling = next((other for other in variants if other.file is variant.file and fitting[other.name]), None)
            if sibling is None:
                raise misfits[variant.name]
            found[variant.name] = replace(
                found[sibling.name], read=functools.partial(_refitted, found[sibling.name], variant.inputs)
            )
            warnings.append(
                f"No samples have the shapes of {variant.name}; those of {sibling.name} were cropped or repeated."
            )
    for samples in found.values():
        if samples.preprocessing and not recipe.images:
            warnings.append(
                f"Images were read as {samples.preprocessing}. For other preprocessing, set [images] in a --recipe."
            )
        if samples.count < _FEW_SAMPLES:
            count = "one sample" if samples.count == 1 else f"{samples.count} samples"
            warnings.append(f"Calibration saw only {count}; other inputs may fall outside its ranges.")
    return found


def _joined(sources: Sequence[Samples]) -> Samples:
    return Samples(
        ", ".join(each.name for each in sources),
        sum(each.count for each in sources),
        lambda: itertools.chain(*sources),
        next((each.preprocessing for each in sources if each.preprocessing), None),
    )


def _refitted(samples: Samples, inputs: Sequence[TensorSpec]) -> Iterator[Sample]:
    for sample in samples:
        places = {spec.name: zip(spec.shape or (), sample[spec.name].shape, strict=True) for spec in inputs}
        yield {
            name: np.asarray(sample[name][np.ix_(*(np.arange(wanted or 0) % size for wanted, size in sizes))])
            for name, sizes in places.items()
        }


def read_through(sources: Sequence[Samples]) -> Calibration:
    """A bad sample is refused here, before any slow work."""
    digest = hashlib.sha256()
    for sample in itertools.chain(*sources):
        for array in sample.values():
            digest.update(array.tobytes())
    names = ", ".join(dict.fromkeys(each.name for each in sources))
    return Calibration(file=names or None, samples=sum(each.count for each in sources), sha256=digest.hexdigest())


def measure_ranges(variant: Variant, samples: Samples, advance: progress.Advance) -> dict[str, Range]:
    """Of a tensor that carries a mask, only the open positions count."""
    graph = variant.model.graph
    floats = {
        name_of(value) for value in (*graph.inputs, *(v for node in graph for v in results(node))) if is_float(value)
    }
    masked = {name_of(value): TAME_DEPTH / 2 for mask in variant.masks for value in mask.gains}
    observer = RangeObserver(variant.model.clone(), {}, floats, ignored_beyond=masked)
    for sample in samples:
        observer.run(sample)
        advance(1)
    return observer.ranges


def fit_masks(variant: Variant, ranges: dict[str, Range]) -> dict[str, Range]:
    """Make each mask just deep enough for the scores that it meets. Returns the ranges that get no headroom.

    The ranges are worked out, not measured, as the samples may not mask anything.
    """
    exact: dict[str, Range] = {}
    for mask in variant.masks:
        spans = {value: with_headroom(ranges[name_of(value)].union(Range(0, 0))) for value in mask.gains}
        scores = {value for value in spans if any(node.op_type == "Softmax" for node in value.consumers())}
        depth = max((spans[value].high - spans[value].low + _MASK_MARGIN) / mask.gains[value] for value in scores)
        mask.set_depth(depth)
        for value, (low, high) in spans.items():
            reach = depth * mask.gains[value]
            span = Range(low - reach, high + reach)
            if value in scores:  # Where the float mask swallowed the score, all masked scores saturate alike.
                span = Range(low - (_MASK_MARGIN if mask.swallows else reach), high)
            exact[name_of(value)] = span.union(exact.get(name_of(value), span))
        for value in mask.switches:
            ranges[name_of(value)] = ranges[name_of(value)].union(Range(-1, 1))
    ranges.update(exact)
    return exact
