"""Hold an ONNX model's bundle to the float model that it came from."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from inlay import progress
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NetworkGraph, NetworkVerification, Origin
from inlay.errors import InputError, describe_invalid
from inlay.graph.closeness import Closeness
from inlay.load.images import Preprocessing
from inlay.load.network import find_network
from inlay.load.recipe import Recipe
from inlay.load.samples import MisfitError, Samples, made_up_sample, open_samples
from inlay.pipeline.network.layers import score_layers
from inlay.pipeline.network.sample_run import parts_from
from inlay.pipeline.network.variants import Variant, open_variants
from inlay.results import LayerScore, NetworkVerifyResult, OutputScore, Place
from inlay.runtime.loading import On, choose_place, load_network, what_runs
from inlay.runtime.network import LoadedNetwork


def verify_network(
    bundle: Bundle,
    data: str | os.PathLike[str] | None,
    reference: str | os.PathLike[str] | None,
    on: On,
    min_sqnr: float | None,
) -> NetworkVerifyResult:
    if min_sqnr is not None and not math.isfinite(min_sqnr):
        raise InputError(f"the SQNR limit is {min_sqnr}.", "give a number of decibels")
    place, recipe, warnings = choose_place(bundle, on), recipe_of(bundle), list[str]()
    samples = _find_samples(bundle, recipe, data, warnings)
    with progress.step("read the float model"):
        variants = _open_references(bundle, recipe, reference)
    loaded = load_network(bundle, place)
    outputs = [
        score for graph, each in samples.items() for score in _score(loaded.model, graph, variants[graph.name], each)
    ]

    layers: list[LayerScore] = []
    layers_ran_on: Place = "cpu"
    if bundle.manifest.size("portable"):
        if place == "emulator" and _parts_from_the_reference(bundle, samples, variants, outputs):
            warnings.append("THE EMULATOR PARTS FROM THE REFERENCE CPU, so the layers were measured on the emulator.")
            layers_ran_on = "emulator"
        for graph, each in samples.items():
            with progress.step("find where the error enters"):
                layers += score_layers(bundle, graph, variants[graph.name], next(iter(each)), layers_ran_on)
    source = next(iter(variants.values())).file
    verification = NetworkVerification(
        ran_on=place,
        ran=what_runs(bundle, place),
        files=loaded.files,
        reference=Origin(name=source.name, revision=source.revision),
        data=", ".join(dict.fromkeys(each.name for each in samples.values())),
        samples=sum(each.count for each in samples.values()),
        outputs=tuple(outputs),
    )
    try:
        bundle.record(verification)
    except InputError as error:
        warnings.append(f"The result is not recorded in the bundle: {error.cause}")
    return NetworkVerifyResult(
        **verification.model_dump(exclude={"reference", "stale", "outputs"}),
        reference=", ".join(dict.fromkeys(variants[graph.name].file.name for graph in samples)),
        outputs=verification.outputs,
        layers=tuple(sorted(layers, key=lambda layer: (layer.output_db is None, layer.output_db, layer.own_db))),
        layers_ran_on=layers_ran_on,
        min_sqnr=min_sqnr,
        passed=None if min_sqnr is None else all(score.sqnr_db >= min_sqnr for score in outputs),
        warnings=tuple(warnings),
    )


def recipe_of(bundle: Bundle) -> Recipe:
    """Settings that a later release added are left out."""
    try:
        return Recipe.model_validate(
            {key: value for key, value in bundle.manifest.recipe.items() if key in Recipe.model_fields}
        )
    except ValidationError as error:
        raise InputError(f"in the recipe of {bundle.folder}, {describe_invalid(error)}.", "build it again") from None


def fitting_samples(
    graphs: Sequence[NetworkGraph], sources: Sequence[str | os.PathLike[str]], recipe: Recipe
) -> dict[NetworkGraph, Samples]:
    """For each graph, the first source that fits it. If none fits any, that is an error."""
    found: dict[NetworkGraph, Samples] = {}
    errors = []
    for graph, source in itertools.product(graphs, sources):
        try:
            found.setdefault(graph, open_samples(source, graph.inputs, recipe.images or Preprocessing()))
        except MisfitError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def _find_samples(
    bundle: Bundle, recipe: Recipe, data: str | os.PathLike[str] | None, warnings: list[str]
) -> dict[NetworkGraph, Samples]:
    graphs = bundle.manifest.network.graphs
    sources = (
        [str(Path(data).expanduser().resolve())]
        if data
        else [each for each in recipe.calibration if Path(each).exists()]
    )
    if not sources:
        warnings.append("There is no --input, so a made-up sample was used; only real ones give a fair figure.")
        return {graph: made_up_sample(graph.inputs) for graph in graphs}
    found = fitting_samples(graphs, [data] if data else sources, recipe)
    if sources[0] in recipe.calibration:
        warnings.append("These are the calibration samples; others, given with --input, are a fairer test.")
    if skipped := [graph.name for graph in graphs if graph not in found]:
        warnings.append(f"The samples do not fit {', '.join(skipped)}, so that was not verified.")
    return found


def _open_references(bundle: Bundle, recipe: Recipe, reference: str | os.PathLike[str] | None) -> dict[str, Variant]:
    graphs, next_step = bundle.manifest.network.graphs, "name the float model with --reference"
    if reference is not None and len(recipe.model) > 1:
        raise InputError("the bundle holds several models, and --reference names one.", "leave it out")
    recipe = recipe.overridden(model=reference and os.fspath(reference)).model_copy(update={"nodes": ()})
    files = []
    for index, name in enumerate(recipe.model):
        if reference is None and not recipe.revision_of(index) and not Path(name).exists():
            raise InputError(f"the bundle was built from {name}, which is not there now.", next_step)
        if (file := find_network(name, recipe.revision_of(index))) is None:
            raise InputError(f"{name} is not an ONNX model.", next_step)
        files.append(file)
    variants = open_variants(files, recipe)
    for graph, variant in itertools.zip_longest(graphs, variants):
        fits = graph and variant and set(variant.inputs) == set(graph.inputs)
        if not fits or not {spec.name for spec in variant.outputs} >= {spec.name for spec in graph.outputs}:
            raise InputError(f"{files[0].name} does not have the bundle's inputs and outputs.", next_step)
    return {graph.name: variant for graph, variant in zip(graphs, variants, strict=True)}


def _score(loaded: LoadedNetwork, graph: NetworkGraph, variant: Variant, samples: Samples) -> list[OutputScore]:
    original, scores = variant.open_reference(), {spec.name: Closeness() for spec in graph.outputs}
    with progress.step("compare", samples.count) as advance:
        for sample in samples:
            expected, ours = original(sample), loaded.run(sample, graph.name)
            for name, score in scores.items():
                score.add(ours[name], expected[name])
            advance(1)
    return [OutputScore(name, each.sqnr_db, each.cosine, each.top1, graph.name) for name, each in scores.items()]


def _parts_from_the_reference(
    bundle: Bundle, samples: dict[NetworkGraph, Samples], variants: dict[str, Variant], emulated: Sequence[OutputScore]
) -> bool:
    loaded = load_network(bundle, "cpu")
    on_cpu = [
        score for graph, each in samples.items() for score in _score(loaded.model, graph, variants[graph.name], each)
    ]
    return any(map(parts_from, emulated, on_cpu))
