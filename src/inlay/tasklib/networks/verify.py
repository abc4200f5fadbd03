"""Hold a bundle's outputs to those of the float model that it came from."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from inlay import progress
from inlay.backends.loader import LoadedComponent, Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin, StoredComponent
from inlay.component import Component
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.graph.ranges import Range
from inlay.load.models.opened import Found
from inlay.load.models.signatures import with_first_signatures
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, Samples, made_up_sample
from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.quantize.compare import Scorer
from inlay.quantize.judge import RANDOM, SQNR, judge, judge_chip
from inlay.quantize.own_noise import allow_own_noise
from inlay.results import OutputScore, Place
from inlay.task_results import LayerScore, NetworkScores
from inlay.tasklib.networks.advice import remedy, remedy_for_clipping
from inlay.tasklib.networks.inputs import RangeWatch
from inlay.tasklib.networks.layers import score_layers
from inlay.tasklib.networks.photos import sample_findings
from inlay.tasklib.networks.samples import fitting_samples
from inlay.tasklib.program import Program
from inlay.tasklib.recipes import calibration_still_there, recipe_of, seen_before
from inlay.tasklib.scores import NAME_THE_REFERENCE, Score, VerifyOptions, refuse_changed_source, require_source
from inlay.verdicts import Judgement, worst

_MADE_UP = "There is no --input, so a made-up sample was used; only real ones give a fair figure."

# It is shown the bundle's outputs and the float model's, for each sample.
_Watch = Callable[[Sample, Sample], None]


class SourceReader(Protocol):
    """The part of a task's tools that reads the float model."""

    def match(self, recipe: Recipe) -> Sequence[Found] | None: ...

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program: ...


def score_outputs(
    loader: Loader,
    place: Place,
    options: VerifyOptions,
    reader: SourceReader,
    samples: Mapping[str, Samples],
    warnings: Sequence[str],
    watch: _Watch | None = None,
) -> tuple[Score, Tally | None]:
    """Run each graph's `samples`. A task with a measure of its own also gets the tally, in their order."""
    bundle = loader.bundle
    sources = _open_sources(bundle, options.reference, reader)
    measure = next(iter(sources.values())).measure
    tally = Tally(measure) if measure else None
    loaded = loader.load(place)

    # The tally must be whole before any graph is judged by it.
    scores = {}
    for name, data in samples.items():
        allow_own_noise(sources[name], data)
        scores[name] = _score(
            loaded.components[name], sources[name], data, tally, watch, clears_state=options.state == "clear"
        )

    findings = _Findings(loader, place, tally, warnings)
    outputs: list[OutputScore] = []
    references: list[Origin] = []
    for name, data in samples.items():
        findings.add_graph(sources[name], data, scores[name])
        outputs += scores[name]
        references.append(sources[name].source)
    skipped = [name for name in bundle.manifest.components if name not in samples]
    if skipped:
        findings.add_skipped(skipped)

    passed = None
    if options.min_sqnr is not None:
        passed = not skipped and all(score.sqnr_db >= options.min_sqnr for score in outputs)
    details = NetworkScores(
        data=", ".join(dict.fromkeys(data.name for data in samples.values())),
        samples=sum(data.count for data in samples.values()),
        outputs=tuple(outputs),
        layers=tuple(sorted(findings.layers, key=_worst_first)),
        layers_ran_on=findings.layers_ran_on,
        min_sqnr=options.min_sqnr,
    )
    judgement = worst(findings.judgements).bounded_by(sample_findings(bundle, samples))
    score = Score(
        judgement=replace(judgement, metric=SQNR, value=min(score.sqnr_db for score in outputs)),
        details=details,
        references=references,
        files=loaded.files,
        count=details.samples,
        recorded={"data": details.data, "samples": details.samples, "outputs": tuple(map(dataclasses.asdict, outputs))},
        passed=passed,
        warnings=findings.warnings,
    )
    return score, tally


class _Findings:
    """What the graphs' scores mean, gathered graph by graph."""

    def __init__(self, loader: Loader, place: Place, tally: Tally | None, warnings: Sequence[str]) -> None:
        self._bundle = loader.bundle
        self._place = place
        self._tally = tally
        self._has_portable_graphs = bool(loader.manifest.size("portable"))
        # Beside the emulator, the reference CPU tells the chip's own faults from those of quantization.
        self._on_cpu = None
        if place == "emulator" and self._has_portable_graphs:
            self._on_cpu = loader.load("cpu")
        self.judgements: list[Judgement] = []
        self.layers: list[LayerScore] = []
        self.layers_ran_on: Place = "cpu"
        self.warnings = list(warnings)

    def add_graph(self, source: Component, data: Samples, scores: Sequence[OutputScore]) -> None:
        if source.is_random(next(iter(data))):
            self.judgements.append(Judgement("unchecked", RANDOM, self._place))
            return
        if self._on_cpu:
            fault = judge_chip(scores, _score(self._on_cpu.components[source.name], source, data))
            if fault:
                self.judgements.append(fault)
                self.layers_ran_on = "emulator"

        survey = Survey.of(data)
        layers = self._score_layers(source, data, scores)
        self.layers += layers
        out_of_range = _inputs_out_of_range(self._bundle.manifest.components[source.name], data)
        self.warnings += out_of_range
        if out_of_range:
            advice = out_of_range[0]
        else:
            advice = survey.odd_sample or _advice_by_layer(self._bundle, source, layers)
        self.judgements.append(judge(scores, self._place, data.count, survey, advice, self._tally))

    def add_skipped(self, names: Sequence[str]) -> None:
        warning = f"The samples do not fit {', '.join(names)}, so that was not verified."
        self.warnings.append(warning)
        self.judgements.append(Judgement("unchecked", f"{warning} Give samples of its shapes too.", self._place))

    def _score_layers(self, source: Component, data: Samples, scores: Sequence[OutputScore]) -> list[LayerScore]:
        if not self._has_portable_graphs:
            return []
        worst_output = min(scores, key=lambda score: score.sqnr_db)
        worst_sample = next(itertools.islice(data, worst_output.worst_sample, None))
        with progress.step("find where the error enters"):
            return score_layers(self._bundle, source, worst_sample, self.layers_ran_on)


def _worst_first(layer: LayerScore) -> tuple[float, float]:
    if layer.output_db is None:
        return math.inf, layer.own_db
    return layer.output_db, layer.own_db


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
    came_quantized = source.came_quantized
    if layers:
        worst_layer = min(layers, key=_worst_first)
        if worst_layer.cause == "clipping":
            return remedy_for_clipping(worst_layer, came_quantized=came_quantized)
    return f"The layers below show where the error enters. {remedy(bundle, came_quantized=came_quantized)}"


def stored_samples(bundle: Bundle, data: PathLike | None) -> tuple[dict[str, Samples], list[str]]:
    """Each graph's samples, from `data` or else from the calibration's files, and warnings."""
    components = bundle.manifest.components
    paths: Sequence[PathLike] = [data] if data else calibration_still_there(bundle)
    if not paths:
        made_up = {name: made_up_sample(component.input_specs) for name, component in components.items()}
        return made_up, [_MADE_UP]
    found = fitting_samples(bundle, components, paths)
    warnings = seen_before(bundle, paths[0])
    for samples in found.values():
        warnings += samples.notes
    return found, warnings


def _open_sources(bundle: Bundle, reference: PathLike | None, reader: SourceReader) -> dict[str, Component]:
    """Each of the bundle's components as it was before the build, read again from its model or from `reference`."""
    recipe = recipe_of(bundle)
    if reference is None:
        for index, name in enumerate(recipe.model):
            require_source(name, recipe.revision_of(index))
    elif len(recipe.model) > 1:
        raise InputError("the bundle holds several models, and --reference names one.", "leave it out")
    else:
        recipe = recipe.overridden(model=os.fspath(reference))

    # The samples have fixed the inputs that they could, and may be gone.
    recipe = with_first_signatures(recipe).model_copy(update={"nodes": (), "calibration": ()})
    found = reader.match(recipe)
    if found is None:
        raise InputError(f"{recipe.model[0]} is not an ONNX model.", NAME_THE_REFERENCE)
    originals = reader.read(found, recipe).components

    components = bundle.manifest.components
    misfit = InputError(f"{found[0].name} does not have the bundle's inputs and outputs.", NAME_THE_REFERENCE)
    if len(originals) != len(components):
        raise misfit
    sources = {}
    for (name, stored), original in zip(components.items(), originals, strict=True):
        if not _has_the_edges_of(original, stored):
            raise misfit
        if reference is None:
            refuse_changed_source(stored.source, original.source.sha256)
        sources[name] = replace(original, name=name)
    return sources


def _has_the_edges_of(original: Component, stored: StoredComponent) -> bool:
    if set(original.inputs) != set(stored.input_specs):
        return False
    return {spec.name for spec in original.outputs} >= {tensor.name for tensor in stored.outputs}


def _score(
    loaded: LoadedComponent,
    source: Component,
    samples: Samples,
    tally: Tally | None = None,
    watch: _Watch | None = None,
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
            if watch:
                watch(ours, expected)
            advance(1)
    return scorer.scores()
