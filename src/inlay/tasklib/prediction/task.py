"""A task of this kind, and how a session runs it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import known_fields
from inlay.errors import VendorError, explain_os_errors
from inlay.load.models.sentence_modules import ModelType
from inlay.tasklib.modalities.encoder import ItemEncoder
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.modalities.photos import Photos
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.networks.runner import TensorRunner
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.task import Runner, SessionScope, Task

if TYPE_CHECKING:
    from inlay.tasklib.prediction.model_reader import ModelReader
    from inlay.tasklib.tools import TaskTools


class PredictionTask(Task):
    takes: EncodedModality[Any]
    usage = "use --input, or `predict`"
    head: type[Head]
    # These are the outputs that the task needs of a PyTorch model.
    outputs: tuple[str, ...]

    @abstractmethod
    def model_reader(self) -> ModelReader:
        """Running a bundle must not load the reader, so it is imported inside this method."""

    def tools(self) -> TaskTools:
        from inlay.tasklib.prediction.tools import PredictionTools

        return PredictionTools(self)

    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner:
        encoder, head = self.open(bundle)
        return PredictionRunner(self, loaded, encoder, head)

    def open(self, bundle: Bundle) -> tuple[ItemEncoder, Head]:
        settings = bundle.manifest.task.model_dump()
        head = bundle.parse(self.head, settings)
        files = {}
        with explain_os_errors(bundle.folder):
            for name in (*head.file_names, *self.takes.file_names):
                files[name] = (bundle.folder / name).read_bytes()
        head.load_files(files)
        graphs = {name: component.input_specs for name, component in bundle.manifest.components.items()}
        settings_model = self.takes.settings_model
        item_settings = bundle.parse(settings_model, known_fields(settings_model, settings))
        return self.takes.encoder(graphs, item_settings, files, finds_words=head.needs_words), head


class PhotoTask(PredictionTask):
    takes: Photos = Photos()

    def model_reader(self) -> ModelReader:
        from inlay.tasklib.prediction.photo_model import PhotoModelReader

        return PhotoModelReader(self.name, self.outputs)


class TextTask(PredictionTask):
    takes: Text = Text()
    # This class of sentence-transformers runs such a model.
    sentence_model_type: ModelType | None = None

    def model_reader(self) -> ModelReader:
        from inlay.tasklib.prediction.text_model import TextModelReader

        return TextModelReader(self.name, self.outputs, self.takes, self.sentence_model_type, self.head.needs_words)


class PredictionRunner(TensorRunner):
    """It runs arrays too, for an application that has preprocessing of its own."""

    def __init__(self, task: Task, loaded: Loaded, encoder: ItemEncoder, head: Head) -> None:
        super().__init__(task, list(loaded.components.values()))
        self._encoder = encoder
        self._head = head

    def prompts(self) -> dict[str, str]:
        return self._encoder.prompts

    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        windows = self._encoder.windows(item, options)
        runs = []
        for window in windows:
            inputs = {spec.name: window.arrays[spec.name] for spec in self._components[window.graph].inputs}
            runs.append(self.prepare_run(inputs, window.graph))

        def predict() -> dict[str, Any]:
            readings = []
            for window, run in zip(windows, runs, strict=True):
                outputs = run()
                if not all(np.isfinite(array).all() for array in outputs.values()):
                    raise VendorError(
                        "the model's output is infinite or NaN for this item.",
                        "`inlay verify --input` names the layer; with --calibration, `auto` avoids an overflow of fp16",
                    )
                readings.append(self._head.read(window.arrays, outputs))
            return self._head.answer_in_windows(windows, readings) | windows[0].facts

        return predict
