"""A task of this kind, and how a session runs it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.errors import VendorError
from inlay.load.models.sentence_modules import ModelType
from inlay.load.options import NetworkOptions, TextNetworkOptions
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.modalities.photos import Photos
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.networks.runner import TensorRunner
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.opening import open_encoder_and_head
from inlay.tasklib.task import SessionScope, Task
from inlay.tasklib.verbs import Predicts

if TYPE_CHECKING:
    from inlay.tasklib.prediction.model_reader import ModelReader
    from inlay.tasklib.tools import TaskTools


class PredictionRunner(TensorRunner, Predicts):
    """It runs arrays too, for an application that has preprocessing of its own."""

    def __init__(self, task: PredictionTask, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None:
        super().__init__(task, bundle, loaded, scope)
        self._encoder, self._head = open_encoder_and_head(bundle, task.takes, task.head)

    def prompts(self) -> dict[str, str]:
        return self._encoder.prompts

    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        windows = self._encoder.windows(item, options)
        runs = []
        for window in windows:
            inputs = {spec.name: window.arrays[spec.name] for spec in self._components[window.graph].inputs}
            runs.append(self.prepare_by_tensors(inputs, window.graph))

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


class PredictionTask(Task):
    takes: EncodedModality[Any]
    usage = "use --input, or `predict`"
    runner: type[PredictionRunner] = PredictionRunner
    head: type[Head]
    # These are the outputs that the task needs of a PyTorch model.
    outputs: tuple[str, ...]

    @abstractmethod
    def model_reader(self) -> ModelReader:
        """Running a bundle must not load the reader, so it is imported inside this method."""

    def tools(self) -> TaskTools:
        from inlay.tasklib.prediction.tools import PredictionTools

        return PredictionTools(self.name, self.takes, self.head, self.model_reader())


class PhotoTask(PredictionTask):
    takes: Photos = Photos()
    options = NetworkOptions
    # Its answers say where things are.
    sees_whole_photo = False

    def model_reader(self) -> ModelReader:
        from inlay.tasklib.prediction.photo_model import PhotoModelReader

        return PhotoModelReader(self.name, self.outputs, self.sees_whole_photo)


class TextTask(PredictionTask):
    takes: Text = Text()
    options = TextNetworkOptions
    # This class of sentence-transformers runs such a model.
    sentence_model_type: ModelType | None = None

    def model_reader(self) -> ModelReader:
        from inlay.tasklib.prediction.text_model import TextModelReader

        return TextModelReader(self.name, self.outputs, self.takes, self.sentence_model_type, self.head.needs_words)
