"""Give each component the samples that fit it."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Calibration, known_fields
from inlay.files import PathLike
from inlay.graph.tensors import TensorSpec
from inlay.load.images import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples import MisfitError, Sample, Samples, open_samples
from inlay.program import Program

_FEW_SAMPLES = 8


def add_calibration_samples(program: Program) -> None:
    """Give each component every source that fits it. One with none borrows from its model at another shape."""
    recipe = program.recipe
    found, misfits = _fitting({each.name: each.inputs for each in program.components}, recipe.calibration, recipe)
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
        if samples.count < _FEW_SAMPLES:
            count = "one sample" if samples.count == 1 else f"{samples.count} samples"
            program.warnings.append(f"Calibration saw only {count}; other inputs may fall outside its ranges.")
    program.calibration = _read_through([each.samples for each in program.components if each.samples])


def fitting_samples(bundle: Bundle, graphs: Iterable[str], sources: Sequence[PathLike]) -> dict[str, Samples]:
    """For each of the bundle's `graphs`, the first source that fits it."""
    inputs = {name: bundle.manifest.components[name].input_specs for name in graphs}
    found, _ = _fitting(inputs, sources, recipe_of(bundle))
    return {name: found[name][0] for name in inputs if name in found}


def recipe_of(bundle: Bundle) -> Recipe:
    """The recipe that built the bundle, without the settings that a later release added."""
    return bundle.parse(Recipe, known_fields(Recipe, bundle.manifest.recipe))


def _fitting(
    inputs: Mapping[str, Sequence[TensorSpec]], sources: Sequence[PathLike], recipe: Recipe
) -> tuple[dict[str, list[Samples]], dict[str, MisfitError]]:
    """The sources that fit each graph, and why the first that does not. A source that fits no graph is an error."""
    found: dict[str, list[Samples]] = {}
    misfits: dict[str, MisfitError] = {}
    for source in sources:
        errors = []
        for name, specs in inputs.items():
            try:
                samples = open_samples(source, specs, recipe.images or Preprocessing())
                found.setdefault(name, []).append(samples)
            except MisfitError as error:
                errors.append(error)
                misfits.setdefault(name, error)
        if len(errors) == len(inputs):
            raise errors[0]
    return found, misfits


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


def _read_through(sources: Sequence[Samples]) -> Calibration:
    """Hash every sample. A bad one is thereby refused before any slow work."""
    digest = hashlib.sha256()
    for sample in itertools.chain(*sources):
        for array in sample.values():
            digest.update(array.tobytes())
    names = ", ".join(dict.fromkeys(each.name for each in sources))
    return Calibration(file=names or None, samples=sum(each.count for each in sources), sha256=digest.hexdigest())
