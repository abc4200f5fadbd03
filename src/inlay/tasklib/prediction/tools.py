"""The commands, for a task that takes photos or text. Given arrays, each does what it does for plain tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inlay.backends.handover import TrialInputs
from inlay.backends.loader import Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Verification
from inlay.errors import InputError
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.network import NetworkFile, find_network, names_a_file
from inlay.load.models.opened import Found
from inlay.load.models.pretrained import Pretrained, find_pretrained, pretrained_beside
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, holds_arrays
from inlay.program import Program
from inlay.results import NetworkBuildResult, NetworkVerifyResult, Place, TaskScore
from inlay.tasklib.modalities.reader import Items, as_samples
from inlay.tasklib.networks.tools import TensorTools, check_graph_options
from inlay.tasklib.networks.verify import refuse_other_options, seen_before, stored_samples, verify_outputs
from inlay.tasklib.prediction.differences import largest_differences
from inlay.tasklib.prediction.head import Described
from inlay.tasklib.prediction.run import run_items
from inlay.tasklib.prediction.task import PredictionTask
from inlay.tasklib.tools import RunOptions, Sealed, VerifyOptions, recipe_of

_LEAST_TO_VERIFY = 2


class PredictionTools(TensorTools):
    opened_by = "inlay.Session"

    def __init__(self, task: PredictionTask) -> None:
        self._task = task
        self._model_reader = task.model_reader()
        self._item_reader = task.takes.reader()

    def find(self, recipe: Recipe) -> Sequence[Found] | None:
        if recipe.task != self._task.name:
            return None
        name = recipe.model[0]
        revision = recipe.revision_of(0)
        if len(recipe.model) > 1:
            raise InputError(f"a bundle for {self._task.name} holds one model.", "build each by itself")
        file = None
        if names_a_file(name, revision):
            file = find_network(name, revision)
        model = pretrained_beside(file) if file else find_pretrained(name, revision)
        if model is None or not self._model_reader.accepts(model):
            raise InputError(
                f"{name} is not a model for {self._task.name} with a config.json and {self._model_reader.needed_file}.",
                "put those beside it, or leave out --task",
            )
        if model.onnx and not file:  # The bundle's recipe names the folder, as the user did.
            model = replace(model, onnx=NetworkFile(model.name, model.onnx.path, model.onnx.revision, model.onnx.hub))
        return [model]

    def check_options(self, recipe: Recipe) -> None:
        self._model_reader.check_options(recipe)
        check_graph_options(recipe)
        for place in recipe.calibration:  # Bad data is refused before the slow export.
            path = Path(place).expanduser()
            if not holds_arrays(path):
                self._item_reader.read(path)

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program:
        (model,) = found
        assert isinstance(model, Pretrained)
        opened, program = self._model_reader.read(model, recipe)
        outputs = {spec.name: spec.shape or () for spec in program.components[0].outputs}
        labels = model.labels or opened.about.labels
        head = self._task.head.of(Described(model, outputs, labels, program.warnings, program.files))
        head.load_files(program.files)
        program.settings |= head.model_dump(mode="json")
        for component in program.components:
            component.measure = head
        program.comparison = self._model_reader.comparison(model, opened, head, recipe)
        return program

    def add_calibration(self, program: Program) -> None:
        self._model_reader.add_calibration(program)

    def build_result(self, sealed: Sealed) -> NetworkBuildResult:
        result: NetworkBuildResult = super().build_result(sealed)
        return replace(result, task=self._score(sealed.manifest.judgement.value))

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
        bundle = loader.bundle
        if self._item_reader.takes_text_option and options.text and not options.input:
            options = replace(options, input=options.text, text=None)
        refuse_other_options(bundle, options)
        encoder, head = self._task.open(bundle)
        items = self._items_to_verify(loader, options)
        if items is None:
            samples, notes = stored_samples(bundle, options.input)
        else:
            batches = self._item_reader.batches(encoder, items.sources, _LEAST_TO_VERIFY)
            samples = {graph: as_samples(items.name, encoder, graph, batch) for graph, batch in batches.items()}
            notes = list(items.notes)
        result, record, tally = verify_outputs(loader, place, options, self, samples, notes)
        assert tally is not None
        value = None
        if any(graph_samples.is_made_up for graph_samples in samples.values()):
            result = replace(result, task=self._score(None))
        else:
            value = head.value(tally.outcomes())
            result = replace(result, task=self._score(None if value is None else round(value, 6)))
        if items:
            result = replace(result, differences=largest_differences(tally, items, batches, encoder, head))
        return result, record.changed(metric=head.metric, value=value)

    def accuracy(self, result: NetworkVerifyResult) -> tuple[str, float | None]:
        return self._task.head.metric, result.task.value if result.task else None

    def run(self, loader: Loader, place: Place, options: RunOptions) -> object:
        if holds_arrays(options.input.expanduser()) or (options.output and self._item_reader.reads_as_tensors):
            return super().run(loader, place, options)
        return run_items(self._task, loader, place, options)

    def photo_preprocessing(self, bundle: Bundle) -> Preprocessing | None:
        encoder, _ = self._task.open(bundle)
        return encoder.photo_preprocessing

    def usage_notes(self, bundle: Bundle) -> list[str]:
        encoder, head = self._task.open(bundle)
        return [encoder.instructions(), head.instructions()]

    def read_sample(self, bundle: Bundle, path: Path) -> dict[str, Sample]:
        if holds_arrays(path):
            return super().read_sample(bundle, path)
        return self._encoded(bundle, self._item_reader.read(path).sources[0])

    def trials(self, bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
        """Noise is no fair test of a model that was calibrated on photos or on text."""
        example = self._encoded(bundle, self._item_reader.example())
        return super().trials(bundle, {**example, **given})

    def _encoded(self, bundle: Bundle, item: object) -> dict[str, Sample]:
        encoder, _ = self._task.open(bundle)
        return {graph: encoder.encode(item, graph).arrays for graph in bundle.manifest.components}

    def _items_to_verify(self, loader: Loader, options: VerifyOptions) -> Items[Any] | None:
        """None where there are only arrays, or nothing."""
        if options.input is None and self._task.takes.has_built_in_items:
            return self._item_reader.built_in("verification")
        data = options.input
        if not data:
            still_there = [place for place in recipe_of(loader.bundle).calibration if Path(place).exists()]
            if not still_there:
                return None
            data = still_there[0]
        if holds_arrays(Path(data).expanduser()):
            return None
        items = self._item_reader.read(Path(data))
        return replace(items, notes=[*seen_before(loader.bundle, data), *items.notes])

    def _score(self, value: float | None) -> TaskScore:
        return TaskScore(self._task.name, self._task.head.metric, value)
