"""Run an export itself, as the original that a bundle made from it is held to."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.load.models.export_graph import recognize
from inlay.load.models.onnx_file import data_files, inside, read_model
from inlay.models.config import DecoderConfig


class ExportReference:
    def __init__(self, path: Path, logits: str, config: DecoderConfig) -> None:
        self._path = path
        self._logits = logits
        self._config = config

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
        with progress.step("load the export"):
            model = self._scorable_model()
            options = ort.SessionOptions()
            options.log_severity_level = 4
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            data_folder = _point_past_links(model, self._path)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
            try:
                serialized = ir.to_proto(model).SerializeToString()
                session = ort.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
            except Exception as error:  # ONNX Runtime's errors have no common base.
                raise self._failure(error) from None
        return self._rows(session, model.graph, sequences)

    def _rows(
        self, session: ort.InferenceSession, graph: ir.Graph, sequences: Sequence[Sequence[int]]
    ) -> Iterator[Floats]:
        """Each token's logits. A sequence is run only once its first row is asked for."""
        for tokens in sequences:
            yield from self._run(session, graph, tokens)

    def _scorable_model(self) -> ir.Model:
        """The export, changed in memory to give logits for every token and not to round its products' inputs."""
        model = read_model(self._path)
        outputs = {value.name: value for value in model.graph.outputs}
        output = outputs[self._logits]
        found = recognize(output)
        found.head.matrix.node.replace_input_with(0, found.head_input)
        for node in model.graph:
            node.attributes.pop("accuracy_level", None)
            node.attributes.pop("sliding_window_cache", None)
        for value in (*found.head.matrix.node.outputs, output):
            value.shape = None
        return model

    def _run(self, session: ort.InferenceSession, graph: ir.Graph, tokens: Sequence[int]) -> Floats:
        feeds = {}
        for value in graph.inputs:
            if not value.is_initializer():
                feeds[str(value.name)] = self._feed(value, tokens)
        try:
            (logits,) = session.run([self._logits], feeds)
            return np.asarray(logits[0], np.float32)
        except Exception as error:
            raise self._failure(error) from None

    def _feed(self, value: ir.Value, tokens: Sequence[int]) -> Array:
        dtype = (value.dtype or ir.DataType.FLOAT).numpy()
        name = str(value.name)
        if value.shape is not None and len(value.shape) == 4:  # It is a cache, which starts empty.
            return np.zeros(self._config.states()[0].input_shape(0), dtype)
        if "mask" in name:
            return np.ones((1, len(tokens)), dtype)
        if "position" in name:
            return np.array([range(len(tokens))], dtype)
        return np.array([tokens], dtype)

    def _failure(self, error: Exception) -> InputError:
        return InputError(
            f"ONNX Runtime cannot run {self._path} on the CPU: {str(error).strip()[:300]}",
            "name the safetensors model, or an export for the CPU, with --reference",
        )


def _point_past_links(model: ir.Model, path: Path) -> Path:
    """Name each data file from the folder where it really is: ONNX Runtime will not follow a hub cache's links."""
    real_folders = [data.resolve().parent for data in data_files(model, path)]
    folder = Path(os.path.commonpath(real_folders or [path.parent]))
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        real_path = inside(path.parent, str(tensor.location), path).resolve()
        location = real_path.relative_to(folder)
        value.const_value = ir.ExternalTensor(
            location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(value.name)
        )
    return folder
