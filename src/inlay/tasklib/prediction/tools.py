"""The commands, for a task that takes photos or text. Given arrays, each does what it does for plain tensors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inlay.backends.handover import Handover, TrialInputs, WholeTask
from inlay.backends.loader import Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.models.network import NetworkFile, find_network, names_a_file
from inlay.load.models.opened import Found
from inlay.load.models.pretrained import Pretrained, find_pretrained, pretrained_beside
from inlay.load.models.signatures import by_signature
from inlay.load.models.stated_task import stated_task
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import holds_arrays
from inlay.results import Place, RunResult, SampleRun
from inlay.task_results import NetworkBuild, TaskScore
from inlay.tasklib.labelled.scoring import LabelScorer
from inlay.tasklib.modalities.encoder import EncodesInGraph
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.modalities.photos.reader import PhotoReader
from inlay.tasklib.modalities.reader import Items, as_samples
from inlay.tasklib.networks.frames import with_frames
from inlay.tasklib.networks.reporting import network_build, trial_of_each_graph
from inlay.tasklib.networks.tools import TensorTools, first_arrays
from inlay.tasklib.networks.verify import score_outputs, stored_samples
from inlay.tasklib.prediction.describing import describe
from inlay.tasklib.prediction.differences import largest_differences
from inlay.tasklib.prediction.head import AnswersInGraph, Head
from inlay.tasklib.prediction.in_graph import task_graphs
from inlay.tasklib.prediction.model_reader import ModelReader
from inlay.tasklib.prediction.opening import open_encoder_and_head
from inlay.tasklib.prediction.run import run_items
from inlay.tasklib.program import Program
from inlay.tasklib.recipes import calibration_still_there, seen_before
from inlay.tasklib.scores import Score, VerifyOptions
from inlay.tasklib.tools import DescribesBuilds, RunOptions

_LEAST_TO_VERIFY = 2


class PredictionTools(TensorTools, DescribesBuilds):
    def __init__(
        self, task_name: str, modality: EncodedModality[Any], head_class: type[Head], model_reader: ModelReader
    ) -> None:
        self._task_name = task_name
        self._modality = modality
        self._head_class = head_class
        self._model_reader = model_reader
        self._item_reader = modality.reader()
        if self._item_reader.takes_text_option:
            self.verify_options += ("text",)
        if head_class.labelled_metric and isinstance(self._item_reader, PhotoReader):
            self.verify_options += ("labels",)
            self.draws = True

    def match(self, recipe: Recipe) -> Sequence[Found] | None:
        if recipe.task != self._task_name:
            return None
        name = recipe.model[0]
        revision = recipe.revision_of(0)
        if len(recipe.model) > 1:
            raise InputError(f"a bundle for {self._task_name} holds one model.", "build each by itself")
        file = None
        if names_a_file(name, revision):
            file = find_network(name, revision)
        if file:
            file, *others = by_signature([file], recipe.signature)
            if others:
                names = ", ".join(str(other.signature) for other in (file, *others))
                raise InputError(
                    f"a bundle for {self._task_name} holds one model, and {name} has the signatures {names}.",
                    "choose one with --signature",
                )
        model = pretrained_beside(file) if file else find_pretrained(name, revision)
        if file and self._model_reader.takes_lone_files:
            has_a_config = model is not None and self._model_reader.accepts(model)
            if not has_a_config or stated_task(file).images:
                return [file]
        if model is None or not self._model_reader.accepts(model):
            raise InputError(
                f"{name} is not a model for {self._task_name} with a config.json and {self._model_reader.needed_file}.",
                "put those beside it, or leave out --task",
            )
        if model.onnx and not file:  # The bundle's recipe names the folder, as the user did.
            model = replace(model, onnx=NetworkFile(model.name, model.onnx.path, model.onnx.revision, model.onnx.hub))
        return [model]

    def check_options(self, recipe: Recipe) -> None:
        self._model_reader.check_options(recipe)
        super().check_options(recipe)
        for place in recipe.calibration:  # Bad data is refused before the slow export.
            path = Path(place).expanduser()
            if not holds_arrays(path):
                self._item_reader.read(path)

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program:
        (model,) = found
        opened, program = self._model_reader.read(model, recipe)
        head = self._head_class.of(describe(model, opened, program))
        head.load_files(program.files)
        program.settings |= head.model_dump(mode="json")
        for component in program.components:
            component.measure = head
        if isinstance(model, Pretrained):
            program.comparison = self._model_reader.comparison(model, opened, head, recipe)
        with_frames(program)
        return program

    def add_calibration(self, program: Program) -> None:
        self._model_reader.add_calibration(program)

    def build_details(self, manifest: Manifest, sample_run: SampleRun | None) -> NetworkBuild:
        return network_build(manifest, sample_run, self._task_score(manifest.judgement.value))

    def score(self, loader: Loader, place: Place, options: VerifyOptions) -> Score:
        bundle = loader.bundle
        if options.text and options.input:
            raise InputError("both --text and --input give the texts to verify on.", "leave out --text")
        data = options.input or options.text
        encoder, head = open_encoder_and_head(bundle, self._modality, self._head_class)
        if options.labels and not data:
            if not Path(options.labels).expanduser().is_dir() or head.labelled_metric != "top-1":
                raise InputError("--labels are of photos, and none are given.", "add --input with their folder")
            data = options.labels
        items = self._items_to_verify(bundle, data)
        if items is None:
            samples, notes = stored_samples(bundle, data)
        else:
            batches = self._item_reader.batches(encoder, items.sources, _LEAST_TO_VERIFY)
            samples = {graph: as_samples(items.name, encoder, graph, batch) for graph, batch in batches.items()}
            notes = list(items.notes)
        scorer = None
        if options.labels:
            if items is None:
                raise InputError(f"--labels are of photos, and {data} holds arrays.", "give the photos as --input")
            scorer = LabelScorer(Path(options.labels).expanduser(), items, encoder, head)
            notes += scorer.notes
        score, tally = score_outputs(loader, place, options, self, samples, notes, scorer.add if scorer else None)
        assert tally is not None

        value = None
        if not any(graph_samples.is_made_up for graph_samples in samples.values()):
            value = head.value(tally.outcomes())
        rounded = None if value is None else round(value, 6)
        details = replace(score.details, task=self._task_score(rounded))
        if scorer:
            details = replace(details, labelled=scorer.score())
        if items:
            details = replace(details, differences=largest_differences(tally, items, batches, encoder, head))
        return replace(
            score,
            judgement=replace(score.judgement, metric=head.metric, value=rounded),
            details=details,
            recorded={**score.recorded, "metric": head.metric, "value": value},
        )

    def run(self, loader: Loader, place: Place, options: RunOptions) -> RunResult:
        if holds_arrays(options.input.expanduser()) or (options.output and self._item_reader.reads_as_tensors):
            if options.draw:
                raise InputError(
                    "--draw is for the answers to photos, and not for arrays.", "leave it out, or --output"
                )
            return super().run(loader, place, options)
        return run_items(self._item_reader, loader, place, options)

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        encoder, head = open_encoder_and_head(bundle, self._modality, self._head_class)
        if encoder.takes_only_arrays:
            why = "There is no task.onnx, as nothing says how a photo becomes the input. [images] in a recipe can."
            return replace(super().handover(bundle, sample), task=WholeTask(notes=[why]))

        item = self._item_reader.example()
        given = {}
        if sample and holds_arrays(sample):
            given = first_arrays(bundle, sample)
        elif sample:
            item = self._item_reader.read(sample).sources[0]

        def trials() -> list[TrialInputs]:
            # Noise is no fair test of a model that was calibrated on photos or on text.
            encoded = {graph: encoder.encode(item, graph).arrays for graph in bundle.manifest.components}
            return trial_of_each_graph(bundle, encoded | given)

        notes = [encoder.instructions(), head.instructions()]
        handover = Handover("inlay.Session", notes, trials, sample is not None, encoder.photo_preprocessing)
        if not isinstance(encoder, EncodesInGraph) or not isinstance(head, AnswersInGraph):
            return handover
        task_notes = [*encoder.task_instructions(), *head.task_instructions()]
        return replace(handover, task=WholeTask(task_graphs(encoder, head, item), notes=task_notes))

    def _items_to_verify(self, bundle: Bundle, data: PathLike | None) -> Items[Any] | None:
        """None where there are only arrays, or nothing."""
        if data is None and self._modality.has_built_in_items:
            return self._item_reader.built_in("verification")
        if not data:
            calibration = calibration_still_there(bundle)
            if not calibration:
                return None
            data = calibration[0]
        if holds_arrays(Path(data).expanduser()):
            return None
        items = self._item_reader.read(Path(data))
        return replace(items, notes=[*seen_before(bundle, data), *items.notes])

    def _task_score(self, value: float | None) -> TaskScore:
        return TaskScore(self._task_name, self._head_class.metric, value)
