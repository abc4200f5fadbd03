"""Give each component the samples that fit it."""

import functools
import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Calibration
from inlay.component import Component
from inlay.files import PathLike
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.arrays import MisfitError
from inlay.load.samples.dataset import Sample, Samples, open_samples
from inlay.load.samples.survey import Survey
from inlay.tasklib.networks.photos import (
    SET_OTHER_IMAGES,
    build_findings,
    preprocessing_to_build,
    preprocessing_to_run,
    with_note_on_photos,
)
from inlay.tasklib.program import Program
from inlay.tflite.kept import is_quantized_throughout

_FEW_SAMPLES = 8


class _Inputs(NamedTuple):
    free: Sequence[TensorSpec]
    fixed: Mapping[str, Sequence[float]]
    # This is for any samples that are photos.
    images: Preprocessing


def add_calibration_samples(program: Program) -> None:
    """Give each component every source that fits it. One with none borrows from its model at another shape."""
    recipe = program.recipe
    graphs = {}
    for component in program.components:
        images = preprocessing_to_build(component, recipe)
        graphs[component.name] = _Inputs(component.inputs, component.fixed_values, images)
    found, misfits = _fitting(graphs, recipe.calibration)
    read_as_photos: dict[str, Preprocessing] = {}
    if recipe.calibration:
        for component in program.components:
            lender = _lender(component, program.components, found)
            if lender is None:
                raise _without_samples(component, misfits[component.name])
            samples = _joined(found[lender])
            images = graphs[lender].images
            if samples.preprocessing:
                read_as_photos[component.name] = images
            is_unstated = not recipe.images and images.basis != "stated"
            program.warnings += _give_samples(component, samples, lender, has_unstated_images=is_unstated)

    # A recipe has one preprocessing. Where the models' differ, each is settled again when photos are given.
    settled = set(read_as_photos.values())
    if not recipe.images and len(settled) == 1:
        program.recipe = recipe.model_copy(update={"images": settled.pop()})
    program.findings += build_findings(program, read_as_photos)
    program.calibration = calibration_record(program.components)


def _without_samples(component: Component, misfit: MisfitError) -> MisfitError:
    if component.signature is None:
        return misfit
    return MisfitError(
        f'no samples fit the signature "{component.signature}": {misfit.cause}',
        "add a --calibration for it, or choose the others with --signature",
    )


def _lender(component: Component, components: Sequence[Component], with_samples: Collection[str]) -> str | None:
    """The name of the component whose samples this one gets: itself, or else the same model at another shape."""
    if component.name in with_samples:
        return component.name
    for other in components:
        if other.is_same_model_as(component) and other.name in with_samples:
            return other.name
    return None


def _give_samples(component: Component, samples: Samples, lender: str, *, has_unstated_images: bool) -> list[str]:
    """Give the component the samples of `lender`, and return the warnings about them."""
    warnings = []
    if lender != component.name:
        samples = replace(samples, read=functools.partial(_refitted, samples, component.inputs))
        warnings.append(f"No samples have the shapes of {component.name}; those of {lender} were cropped or repeated.")
    if samples.preprocessing and has_unstated_images:
        warnings.append(f"Images were read as {samples.preprocessing}. {SET_OTHER_IMAGES}")
    if samples.count < _FEW_SAMPLES and not (component.tflite and is_quantized_throughout(component.tflite)):
        count = "one sample" if samples.count == 1 else f"{samples.count} samples"
        warnings.append(f"Calibration saw only {count}; other inputs may fall outside its ranges.")

    component.samples = samples
    # The survey reads every sample, so a bad one is refused before any slow work.
    component.survey = Survey.of(samples)
    warnings += samples.notes
    if component.survey.odd_sample:
        warnings.append(component.survey.odd_sample)
    return warnings


def fitting_samples(bundle: Bundle, graphs: Iterable[str], sources: Sequence[PathLike]) -> dict[str, Samples]:
    """For each of the bundle's `graphs`, the first source that fits it."""
    stored = bundle.manifest.components
    inputs = {}
    for name in graphs:
        inputs[name] = _Inputs(stored[name].input_specs, stored[name].fixed, preprocessing_to_run(bundle, name))
    found, _ = _fitting(inputs, sources)
    fitting = {}
    for name in inputs:
        if name in found:
            fitting[name] = with_note_on_photos(found[name][0], bundle, name)
    return fitting


def _fitting(
    graphs: Mapping[str, _Inputs], sources: Sequence[PathLike]
) -> tuple[dict[str, list[Samples]], dict[str, MisfitError]]:
    """For each graph, the sources that fit it, and the error of the first that does not. Each source must fit one."""
    found: dict[str, list[Samples]] = {}
    misfits: dict[str, MisfitError] = {}
    for source in sources:
        errors = []
        fitting = {}
        for name, graph in graphs.items():
            try:
                fitting[name] = open_samples(source, graph.free, graph.images, graph.fixed)
            except MisfitError as error:
                errors.append(error)
                misfits.setdefault(name, error)
        if not fitting:
            raise errors[0]
        # Arrays that bear the names of one model's inputs are not for another's of the same shapes.
        fits_one_by_name = any(not samples.is_renamed for samples in fitting.values())
        for name, samples in fitting.items():
            if samples.is_renamed and fits_one_by_name:
                misfits.setdefault(name, MisfitError(f"{source} is for another model.", f"add samples for {name}"))
            else:
                found.setdefault(name, []).append(samples)
    return found, misfits


def _joined(sources: Sequence[Samples]) -> Samples:
    names = []
    count = 0
    preprocessing = None
    notes: list[str] = []
    for source in sources:
        names.append(source.name)
        count += source.count
        if preprocessing is None and source.preprocessing:
            preprocessing = source.preprocessing
        notes += source.notes
    return Samples(", ".join(names), count, lambda: itertools.chain(*sources), preprocessing, notes)


def _refitted(samples: Samples, inputs: Sequence[TensorSpec]) -> Iterator[Sample]:
    for sample in samples:
        yield {spec.name: _cropped_or_repeated(sample[spec.name], spec) for spec in inputs}


def _cropped_or_repeated(array: Array, spec: TensorSpec) -> Array:
    indices = []
    for wanted, size in zip(spec.shape or (), array.shape, strict=True):
        indices.append(np.arange(wanted or 0) % size)
    return np.asarray(array[np.ix_(*indices)])


def calibration_record(components: Sequence[Component]) -> Calibration:
    names = []
    count = 0
    digest = hashlib.sha256()
    for component in components:
        if component.samples:
            names.append(component.samples.name)
            count += component.samples.count
        if component.survey:
            digest.update(component.survey.sha256.encode())
    file = ", ".join(dict.fromkeys(names))
    return Calibration(file=file or None, samples=count, sha256=digest.hexdigest())
