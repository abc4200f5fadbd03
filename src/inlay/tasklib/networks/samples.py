"""Give each component the samples that fit it."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Calibration
from inlay.files import PathLike
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.arrays import MisfitError
from inlay.load.samples.dataset import Sample, Samples, open_samples
from inlay.load.samples.survey import Survey
from inlay.program import Component, Program
from inlay.tasklib.networks.photos import (
    SET_OTHER_IMAGES,
    build_findings,
    preprocessing_to_build,
    preprocessing_to_run,
    with_note_on_photos,
)
from inlay.tflite.kept import is_quantized_throughout

_FEW_SAMPLES = 8


class _Inputs(NamedTuple):
    free: Sequence[TensorSpec]
    fixed: Mapping[str, Sequence[float]]
    images: Preprocessing  # for any samples that are photos


def add_calibration_samples(program: Program) -> None:
    """Give each component every source that fits it. One with none borrows from its model at another shape."""
    recipe = program.recipe
    graphs = {}
    for component in program.components:
        images = preprocessing_to_build(component, recipe)
        graphs[component.name] = _Inputs(component.inputs, component.fixed_values, images)
    found, misfits = _fitting(graphs, recipe.calibration)
    read_as_photos: dict[str, Preprocessing] = {}
    for component in program.components if recipe.calibration else ():
        siblings = (other.name for other in program.components if other.source == component.source)
        lender = next((name for name in (component.name, *siblings) if name in found), None)
        if lender is None:
            raise misfits[component.name]
        component.samples = samples = _joined(found[lender])
        if lender != component.name:
            component.samples = replace(samples, read=functools.partial(_refitted, samples, component.inputs))
            program.warnings.append(
                f"No samples have the shapes of {component.name}; those of {lender} were cropped or repeated."
            )
        if samples.preprocessing:
            read_as_photos[component.name] = how = graphs[lender].images
            if not recipe.images and how.basis != "stated":
                program.warnings.append(f"Images were read as {samples.preprocessing}. {SET_OTHER_IMAGES}")
        if samples.count < _FEW_SAMPLES and not (component.tflite and is_quantized_throughout(component.tflite)):
            count = "one sample" if samples.count == 1 else f"{samples.count} samples"
            program.warnings.append(f"Calibration saw only {count}; other inputs may fall outside its ranges.")
        component.survey = Survey.of(component.samples)  # A bad sample is thereby refused before any slow work.
        program.warnings += [*samples.notes, *filter(None, [component.survey.odd_sample])]
    # A recipe has one preprocessing. Where the models' differ, each is settled again when photos are given.
    if not recipe.images and len(settled := set(read_as_photos.values())) == 1:
        program.recipe = recipe.model_copy(update={"images": settled.pop()})
    program.findings += build_findings(program, read_as_photos)
    program.calibration = calibration_record(program.components)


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
    """The sources that fit each graph, and why the first that does not. A source that fits no graph is an error."""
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
        for name, samples in fitting.items():
            if samples.is_renamed and not all(each.is_renamed for each in fitting.values()):
                misfits.setdefault(name, MisfitError(f"{source} is for another model.", f"add samples for {name}"))
            else:
                found.setdefault(name, []).append(samples)
    return found, misfits


def _joined(sources: Sequence[Samples]) -> Samples:
    return Samples(
        ", ".join(each.name for each in sources),
        sum(each.count for each in sources),
        lambda: itertools.chain(*sources),
        next((each.preprocessing for each in sources if each.preprocessing), None),
        [note for each in sources for note in each.notes],
    )


def _refitted(samples: Samples, inputs: Sequence[TensorSpec]) -> Iterator[Sample]:
    for sample in samples:
        places = {spec.name: zip(spec.shape or (), sample[spec.name].shape, strict=True) for spec in inputs}
        yield {
            name: np.asarray(sample[name][np.ix_(*(np.arange(wanted or 0) % size for wanted, size in sizes))])
            for name, sizes in places.items()
        }


def calibration_record(components: Sequence[Component]) -> Calibration:
    sources = [each.samples for each in components if each.samples]
    digest = hashlib.sha256("".join(each.survey.sha256 for each in components if each.survey).encode())
    names = ", ".join(dict.fromkeys(each.name for each in sources))
    return Calibration(file=names or None, samples=sum(each.count for each in sources), sha256=digest.hexdigest())
