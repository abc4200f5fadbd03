"""The commands, for a task that takes photos or text. Given arrays, each does what it does for plain tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from inlay.backends.handover import TrialInputs
from inlay.backends.loader import Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Verification, known_fields
from inlay.errors import InputError
from inlay.load.media.images import made_up_photo
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.network import NetworkFile, find_network, names_a_file
from inlay.load.models.opened import Found
from inlay.load.models.pretrained import Pretrained, find_pretrained, pretrained_beside
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, holds_arrays
from inlay.program import Program
from inlay.results import NetworkBuildResult, NetworkVerifyResult, Place, TaskScore
from inlay.tasklib.networks.tools import TensorTools, check_graph_options
from inlay.tasklib.networks.verify import refuse_other_options, seen_before, stored_samples, verify_outputs
from inlay.tasklib.prediction.differences import largest_differences
from inlay.tasklib.prediction.head import Described
from inlay.tasklib.prediction.items import Items, as_samples, built_in_items, by_graph, read_items
from inlay.tasklib.prediction.library_photos import PhotoComparison
from inlay.tasklib.prediction.library_texts import TextComparison
from inlay.tasklib.prediction.photo_model import read_photo_model
from inlay.tasklib.prediction.run import run_items
from inlay.tasklib.prediction.task import FrontSettings, PredictionTask
from inlay.tasklib.prediction.text_model import add_text_calibration, read_text_model
from inlay.tasklib.tools import RunOptions, Sealed, VerifyOptions, recipe_of

_LEAST_TO_VERIFY = 2


class PredictionTools(TensorTools):
    opened_by = "inlay.Session"

    def __init__(self, task: PredictionTask) -> None:
        self._task = task

    def find(self, recipe: Recipe) -> Sequence[Found] | None:
        if recipe.task != self._task.name:
            return None
        name = recipe.model[0]
        revision = recipe.revision_of(0)
        if len(recipe.model) > 1:
            raise InputError(f"a bundle for {self._task.name} holds one model.", "build each by itself")
        file = find_network(name, revision) if names_a_file(name, revision) else None
        model = pretrained_beside(file) if file else find_pretrained(name, revision)
        if model is None or not (model.takes_images if self._task.takes == "photos" else model.takes_text):
            needed = "a preprocessor_config.json" if self._task.takes == "photos" else "a tokenizer"
            raise InputError(
                f"{name} is not a model for {self._task.name} with a config.json and {needed}.",
                "put those beside it, or leave out --task",
            )
        if model.onnx and not file:  # The bundle's recipe names the folder, as the user did.
            model = replace(model, onnx=NetworkFile(model.name, model.onnx.path, model.onnx.revision, model.onnx.hub))
        return [model]

    def check_options(self, recipe: Recipe) -> None:
        if self._task.takes == "photos":
            super().check_options(recipe)
        elif recipe.context_length and recipe.shape:
            raise InputError("both --context-length and --shape give the lengths of text.", "leave out --shape")
        check_graph_options(recipe)
        for path in map(Path, recipe.calibration):  # Bad data is refused before the slow export.
            if not holds_arrays(path.expanduser()):
                read_items(self._task, path)

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program:
        (model,) = found
        assert isinstance(model, Pretrained)
        read_model = read_photo_model if self._task.takes == "photos" else read_text_model
        opened, program = read_model(self._task, model, recipe)
        outputs = {spec.name: spec.shape or () for spec in program.components[0].outputs}
        labels = model.labels or opened.about.labels
        head = self._task.head.of(Described(model, outputs, labels, program.warnings, program.files))
        head.load_files(program.files)
        program.settings |= head.model_dump(mode="json")
        for component in program.components:
            component.measure = head
        if self._task.takes == "photos":
            program.comparison = PhotoComparison(self._task, model, head, recipe, opened.about.images)
        else:
            program.comparison = TextComparison(self._task, model, head)
        return program

    def add_calibration(self, program: Program) -> None:
        paths = [Path(each).expanduser() for each in program.recipe.calibration]
        if self._task.takes == "photos" or any(map(holds_arrays, paths)):
            super().add_calibration(program)
        else:
            add_text_calibration(self._task, program, paths)

    def build_result(self, sealed: Sealed) -> NetworkBuildResult:
        result: NetworkBuildResult = super().build_result(sealed)
        return replace(result, task=self._score(sealed.manifest.judgement.value))

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
        bundle = loader.bundle
        if self._task.takes == "text" and options.text and not options.input:
            options = replace(options, input=options.text, text=None)
        refuse_other_options(bundle, options)
        encoder, head = self._task.open(bundle)
        if (items := self._to_verify(loader, options)) is None:
            samples, notes = stored_samples(bundle, options.input)
        else:
            routed = by_graph(encoder, items.sources, next(iter(bundle.manifest.components)), _LEAST_TO_VERIFY)
            samples = {graph: as_samples(items.name, encoder, graph, sources) for graph, sources in routed.items()}
            notes = list(items.notes)
        result, record, tally = verify_outputs(loader, place, options, self, samples, notes)
        assert tally is not None
        is_real = not any(each.is_made_up for each in samples.values())
        value = head.value(tally.outcomes()) if is_real else None
        result = replace(result, task=self._score(value and round(value, 6)))
        if items:
            order = [(graph, source) for graph, sources in routed.items() for source in sources]
            result = replace(result, differences=largest_differences(tally, items, order, encoder, head))
        return result, record.changed(metric=head.metric, value=value)

    def accuracy(self, result: NetworkVerifyResult) -> tuple[str, float | None]:
        return self._task.head.metric, result.task.value if result.task else None

    def run(self, loader: Loader, place: Place, options: RunOptions) -> object:
        if holds_arrays(options.input.expanduser()) or (options.output and self._task.takes == "photos"):
            return super().run(loader, place, options)
        return run_items(self._task, loader, place, options)

    def photo_preprocessing(self, bundle: Bundle) -> Preprocessing | None:
        return bundle.parse(FrontSettings, known_fields(FrontSettings, bundle.manifest.task.model_dump())).images

    def usage_notes(self, bundle: Bundle) -> list[str]:
        return [each.instructions() for each in self._task.open(bundle)]

    def read_sample(self, bundle: Bundle, path: Path) -> dict[str, Sample]:
        if holds_arrays(path):
            return super().read_sample(bundle, path)
        return self._encoded(bundle, read_items(self._task, path).sources[0])

    def trials(self, bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
        """Noise is no fair test of a model that was calibrated on photos or on text."""
        item = (
            made_up_photo() if self._task.takes == "photos" else built_in_items(self._task, "verification").sources[1]
        )
        return super().trials(bundle, {**self._encoded(bundle, item), **given})

    def _encoded(self, bundle: Bundle, item: object) -> dict[str, Sample]:
        encoder, _ = self._task.open(bundle)
        return {graph: encoder.encode(item, graph).arrays for graph in bundle.manifest.components}

    def _to_verify(self, loader: Loader, options: VerifyOptions) -> Items | None:
        """None where there are only arrays, or nothing."""
        if options.input is None and self._task.takes == "text":
            return built_in_items(self._task, "verification")
        calibration = (each for each in recipe_of(loader.bundle).calibration if Path(each).exists())
        if (data := options.input or next(calibration, None)) is None or holds_arrays(Path(data).expanduser()):
            return None
        items = read_items(self._task, Path(data))
        return replace(items, notes=[*seen_before(loader.bundle, data), *items.notes])

    def _score(self, value: float | None) -> TaskScore:
        return TaskScore(self._task.name, self._task.head.metric, value)
