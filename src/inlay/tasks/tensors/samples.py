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
from inlay.load.arrays import MisfitError
from inlay.load.preprocessing import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples import Sample, Samples, open_samples
from inlay.load.survey import Survey
from inlay.program import Component, Program
from inlay.tasks.tools import recipe_of
from inlay.tflite.kept import is_quantized_throughout

_FEW_SAMPLES = 8


class _Inputs(NamedTuple):
    free: Sequence[TensorSpec]
    fixed: Mapping[str, Sequence[float]]


def add_calibration_samples(program: Program) -> None:
    """Give each component every source that fits it. One with none borrows from its model at another shape."""
    recipe = program.recipe
    graphs = {each.name: _Inputs(each.inputs, each.fixed_values) for each in program.components}
    found, misfits = _fitting(graphs, recipe.calibration, recipe)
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
        if samples.preprocessing and not recipe.images:
            program.recipe = recipe.overridden(images=Preprocessing().model_dump())
            program.warnings.append(
                f"Images were read as {samples.preprocessing}. For other preprocessing, set [images] in a --recipe."
            )
        if samples.count < _FEW_SAMPLES and not (component.tflite and is_quantized_throughout(component.tflite)):
            count = "one sample" if samples.count == 1 else f"{samples.count} samples"
            program.warnings.append(f"Calibration saw only {count}; other inputs may fall outside its ranges.")
        component.survey = Survey.of(component.samples)  # A bad sample is thereby refused before any slow work.
        program.warnings += [*samples.notes, *filter(None, [component.survey.odd_sample])]
    program.calibration = calibration_record(program.components)


def fitting_samples(bundle: Bundle, graphs: Iterable[str], sources: Sequence[PathLike]) -> dict[str, Samples]:
    """For each of the bundle's `graphs`, the first source that fits it."""
    stored = bundle.manifest.components
    inputs = {name: _Inputs(stored[name].input_specs, stored[name].fixed) for name in graphs}
    found, _ = _fitting(inputs, sources, recipe_of(bundle))
    return {name: found[name][0] for name in inputs if name in found}


def _fitting(
    graphs: Mapping[str, _Inputs], sources: Sequence[PathLike], recipe: Recipe
) -> tuple[dict[str, list[Samples]], dict[str, MisfitError]]:
    """The sources that fit each graph, and why the first that does not. A source that fits no graph is an error."""
    found: dict[str, list[Samples]] = {}
    misfits: dict[str, MisfitError] = {}
    for source in sources:
        errors = []
        fitting = {}
        for name, graph in graphs.items():
            try:
                fitting[name] = open_samples(source, graph.free, recipe.images or Preprocessing(), graph.fixed)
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
