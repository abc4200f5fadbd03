"""A task of this kind, and how a session runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import known_fields
from inlay.errors import VendorError, explain_os_errors
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.sentence_modules import ModelType
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.models.tokenizer.files import TOKENIZER
from inlay.tasklib.networks.runner import TensorRunner
from inlay.tasklib.prediction.head import Graphs, Head
from inlay.tasklib.prediction.photo_encoder import PhotoEncoder
from inlay.tasklib.prediction.text_encoder import TextEncoder, TextSettings
from inlay.tasklib.task import ItemOptions, Runner, SessionScope, Task

if TYPE_CHECKING:
    from inlay.tasklib.tools import TaskTools

AS_TENSORS = "build it as plain arrays, with --task tensors"
Encoder = PhotoEncoder | TextEncoder


class FrontSettings(BaseModel):
    """How an item is preprocessed. The manifest has these beside the head's."""

    images: Preprocessing = Preprocessing()
    text: TextSettings = TextSettings(padding_token=0)


class PredictionTask(Task):
    takes: Literal["photos", "text"]
    usage = "use --input, or `predict`"
    head: type[Head]
    outputs: tuple[str, ...]  # that it needs of a PyTorch model
    texts_an_item = range(1, 2)
    sentence_model_type: ModelType | None = None  # the class of sentence-transformers that runs such a model

    def tools(self) -> TaskTools:
        from inlay.tasklib.prediction.tools import PredictionTools

        return PredictionTools(self)

    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner:
        return PredictionRunner(self, loaded, *self.open(bundle))

    def open(self, bundle: Bundle) -> tuple[Encoder, Head]:
        settings = bundle.manifest.task.model_dump()
        head = bundle.parse(self.head, settings)
        with explain_os_errors(bundle.folder):
            names = [*head.file_names, *[TOKENIZER] * (self.takes == "text")]
            files = {name: (bundle.folder / name).read_bytes() for name in names}
        head.load_files(files)
        graphs = {name: component.input_specs for name, component in bundle.manifest.components.items()}
        return self.encoder(graphs, bundle.parse(FrontSettings, known_fields(FrontSettings, settings)), files), head

    def encoder(self, graphs: Graphs, front: FrontSettings, files: Mapping[str, bytes]) -> Encoder:
        if self.takes == "photos":
            return PhotoEncoder(graphs, front.images)
        tokenizer = EncoderTokenizer(files[TOKENIZER].decode(errors="replace"), TOKENIZER)
        return TextEncoder(graphs, tokenizer, front.text, counts=self.texts_an_item, finds_words=self.head.needs_words)


class PredictionRunner(TensorRunner):
    """It runs arrays too, for an application that has preprocessing of its own."""

    def __init__(self, task: Task, loaded: Loaded, encoder: Encoder, head: Head) -> None:
        super().__init__(task, list(loaded.components.values()))
        self._encoder = encoder
        self._head = head

    def prompts(self) -> dict[str, str]:
        return self._encoder.prompts if isinstance(self._encoder, TextEncoder) else {}

    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        if isinstance(self._encoder, TextEncoder):
            windows = self._encoder.windows(item, options)
        else:
            windows = [self._encoder.encode(item)]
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
