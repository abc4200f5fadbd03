"""Hold a bundle's outputs to those of the float model that it came from."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from inlay import progress
from inlay.backends.loader import LoadedComponent, Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredComponent, Verification
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.graph.encodings import Range
from inlay.load.models.opened import Found
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Samples, made_up_sample
from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.program import Component, Program
from inlay.quantize.compare import Scorer
from inlay.quantize.judge import RANDOM, judge, judge_chip
from inlay.results import LayerScore, NetworkVerifyResult, OutputScore, Place
from inlay.tasklib.networks.advice import remedy, remedy_for_clipping
from inlay.tasklib.networks.inputs import RangeWatch
from inlay.tasklib.networks.layers import score_layers
from inlay.tasklib.networks.photos import sample_findings
from inlay.tasklib.networks.samples import fitting_samples
from inlay.tasklib.tools import VerifyOptions, recipe_of, record_of, refuse_changed_source
from inlay.verdicts import Judgement, worst


class SourceReader(Protocol):
    """The part of a task's tools that reads the float model."""

    def find(self, recipe: Recipe) -> Sequence[Found] | None: ...

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program: ...


def refuse_other_options(bundle: Bundle, options: VerifyOptions) -> None:
    if (options.text, options.tokens, options.max_kl) != (None, None, None):
        raise InputError(
            f"{bundle.folder} holds an ONNX model, which is verified on samples.", "use --input and --min-sqnr"
        )
    if options.min_sqnr is not None and not math.isfinite(options.min_sqnr):
        raise InputError(f"the SQNR limit is {options.min_sqnr}.", "give a number of decibels")


def verify_outputs(
    loader: Loader,
    place: Place,
    options: VerifyOptions,
    reader: SourceReader,
    samples: Mapping[str, Samples],
    warnings: list[str],
) -> tuple[NetworkVerifyResult, Verification, Tally | None]:
    """Run each graph's `samples`. A task with a measure of its own also gets the tally, in their order."""
    bundle = loader.bundle
    min_sqnr = options.min_sqnr
    sources = _open_sources(bundle, options.reference, reader)
    measure = next(iter(sources.values())).measure
    tally = Tally(measure) if measure else None
    loaded = loader.load(place)
    on_cpu = loader.load("cpu") if place == "emulator" and bundle.manifest.size("portable") else None

    outputs: list[OutputScore] = []
    layers: list[LayerScore] = []
    judgements = []
    layers_ran_on: Place = "cpu"
    clears_state = options.state == "clear"
    scored = {
        name: _score(loaded.components[name], sources[name], data, tally, clears_state=clears_state)
        for name, data in samples.items()
    }
    for name, data in samples.items():
        scores = scored[name]
        outputs += scores
        if sources[name].is_random(next(iter(data))):
            judgements.append(Judgement("unchecked", RANDOM, place))
            continue
        if on_cpu and (fault := judge_chip(scores, _score(on_cpu.components[name], sources[name], data))):
            judgements.append(fault)
            layers_ran_on = "emulator"
        survey = Survey.of(data)
        own_layers = []
        if bundle.manifest.size("portable"):
            worst_sample = next(itertools.islice(data, min(scores, key=lambda each: each.sqnr_db).worst_sample, None))
            with progress.step("find where the error enters"):
                own_layers = score_layers(bundle, sources[name], worst_sample, layers_ran_on)
        layers += own_layers
        outside = _inputs_out_of_range(loaded.components[name].stored, data)
        warnings += outside
        advice = next(iter(outside), survey.odd_sample or _advice_by_layer(bundle, sources[name], own_layers))
        judgements.append(judge(scores, place, data.count, survey, advice, tally))
    if skipped := ", ".join(name for name in bundle.manifest.components if name not in samples):
        warnings.append(f"The samples do not fit {skipped}, so that was not verified.")
        judgements.append(Judgement("unchecked", f"{warnings[-1]} Give samples of its shapes too.", place))

    judgement = worst(judgements).bounded_by(sample_findings(bundle, samples))
    result = NetworkVerifyResult(
        ran_on=place,
        ran=loader.describe(place),
        files=loaded.files,
        reference=", ".join(dict.fromkeys(sources[name].source.name for name in samples)),
        data=", ".join(dict.fromkeys(each.name for each in samples.values())),
        samples=sum(each.count for each in samples.values()),
        outputs=tuple(outputs),
        layers=tuple(sorted(layers, key=_worst_first)),
        layers_ran_on=layers_ran_on,
        min_sqnr=min_sqnr,
        passed=None if min_sqnr is None else not skipped and all(score.sqnr_db >= min_sqnr for score in outputs),
        warnings=tuple(dict.fromkeys(warnings)),
        verdict=judgement.verdict,
        verdict_reason=judgement.reason,
    )
    return result, record_of(result, next(iter(sources.values())).source, "data", "samples", "outputs"), tally


def _worst_first(layer: LayerScore) -> tuple[float, float]:
    return math.inf if layer.output_db is None else layer.output_db, layer.own_db


def _inputs_out_of_range(component: StoredComponent, samples: Samples) -> list[str]:
    if samples.is_made_up:
        return []
    watch = RangeWatch(component)
    for sample in samples:
        for spec in component.input_specs:
            array = sample[spec.name]
            if array.dtype.kind == "f" and array.size:
                watch.add(spec.name, array, Range(float(array.min()), float(array.max())))
    return watch.sentences()


def _advice_by_layer(bundle: Bundle, source: Component, layers: Sequence[LayerScore]) -> str:
    came_quantized = bool(source.encodings)
    if layers and (layer := min(layers, key=_worst_first)).cause == "clipping":
        return remedy_for_clipping(layer, came_quantized=came_quantized)
    return f"The layers below show where the error enters. {remedy(bundle, came_quantized=came_quantized)}"


def stored_samples(bundle: Bundle, data: PathLike | None) -> tuple[dict[str, Samples], list[str]]:
    """Each graph's samples, from `data` or else from the calibration's files, and warnings."""
    components = bundle.manifest.components
    calibration = recipe_of(bundle).calibration
    sources = [data] if data else [each for each in calibration if Path(each).exists()]
    if not sources:
        warning = "There is no --input, so a made-up sample was used; only real ones give a fair figure."
        return {name: made_up_sample(component.input_specs) for name, component in components.items()}, [warning]
    found = fitting_samples(bundle, components, sources)
    return found, [*seen_before(bundle, sources[0]), *(note for each in found.values() for note in each.notes)]


def seen_before(bundle: Bundle, data: PathLike) -> list[str]:
    is_calibration = str(Path(data).expanduser().resolve()) in recipe_of(bundle).calibration
    return ["These are the calibration samples; others, given with --input, are a fairer test."] * is_calibration


def _open_sources(bundle: Bundle, reference: PathLike | None, reader: SourceReader) -> dict[str, Component]:
    """Each of the bundle's components as it was before the build, read again from its model or from `reference`."""
    recipe = recipe_of(bundle)
    next_step = "name the float model with --reference"
    if reference is not None and len(recipe.model) > 1:
        raise InputError("the bundle holds several models, and --reference names one.", "leave it out")
    recipe = recipe.overridden(model=reference and os.fspath(reference))
    for index, name in enumerate(recipe.model):
        if reference is None and not recipe.revision_of(index) and not Path(name).exists():
            raise InputError(f"the bundle was built from {name}, which is not there now.", next_step)
    # The samples have fixed the inputs that they could, and may be gone.
    recipe = recipe.model_copy(update={"nodes": (), "calibration": ()})
    if (found := reader.find(recipe)) is None:
        raise InputError(f"{recipe.model[0]} is not an ONNX model.", next_step)
    sources = reader.read(found, recipe).components
    for stored, source in itertools.zip_longest(bundle.manifest.components.values(), sources):
        fits = stored and source and set(source.inputs) == set(stored.input_specs)
        if not fits or not {spec.name for spec in source.outputs} >= {tensor.name for tensor in stored.outputs}:
            raise InputError(f"{found[0].name} does not have the bundle's inputs and outputs.", next_step)
        if reference is None:
            refuse_changed_source(stored.source, source.source.sha256)
    return {name: replace(source, name=name) for name, source in zip(bundle.manifest.components, sources, strict=True)}


def _score(
    loaded: LoadedComponent,
    source: Component,
    samples: Samples,
    tally: Tally | None = None,
    *,
    clears_state: bool = False,
) -> list[OutputScore]:
    original = source.open_reference()
    scorer = Scorer(source, [spec.name for spec in loaded.outputs], made_up=samples.is_made_up)
    with progress.step("compare", samples.count) as advance:
        for sample in samples:
            if clears_state:
                loaded.reset()
                original = source.open_reference()
            expected = original(sample)
            ours = loaded.run(sample)
            scorer.add(sample, ours, expected)
            if tally:
                tally.add(sample, ours, expected)
            advance(1)
    return scorer.scores()
