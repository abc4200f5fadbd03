"""What a lone ONNX or TFLite file says that it is for."""

from __future__ import annotations

import mmap
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inlay.errors import InputError, explain_os_errors
from inlay.graph.values import known_sizes
from inlay.load.media.library_size import Size
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models import ultralytics
from inlay.load.models.network import NetworkFile
from inlay.load.models.onnx_file import read_model
from inlay.load.options import Detector
from inlay.tflite.detection import detection_operator
from inlay.tflite.flatbuffer import load
from inlay.tflite.objects import Flatbuffer

MAX_METADATA_BYTES = 4 * 2**20
# This is how protobuf spells an entry of `metadata_props` whose key is "names".
_NAMES_ENTRY = b"\x0a\x05names\x12"

_Shapes = Sequence[Sequence[int | None]]


@dataclass(frozen=True)
class StatedTask:
    """A file may state some of this, and name no task that Inlay has."""

    task: str | None = None
    labels: Mapping[int, str] = field(default_factory=dict)
    images: Preprocessing | None = None
    # This is the height and width, for an input that leaves them open.
    size: Size | None = None
    detector: Detector | None = None


def stated_task(file: NetworkFile) -> StatedTask:
    """A file that cannot be read states nothing. Whatever opens it next says what is wrong with it."""
    if file.is_tflite:
        return _of_tflite(file)
    if file.is_pt2 or not _has_names(file.path):
        return StatedTask()
    try:
        model = read_model(file.path)
    except InputError:
        return StatedTask()
    inputs = [known_sizes(value) or () for value in model.graph.inputs if value.const_value is None]
    outputs = [known_sizes(value) or () for value in model.graph.outputs]
    return _of_an_export(ultralytics.from_properties(model.metadata_props, file.path.name), inputs, outputs)


def _has_names(path: Path) -> bool:
    """A look at the bytes spares any other model from being parsed twice."""
    with explain_os_errors(path), path.open("rb") as file:
        if not path.stat().st_size:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(_NAMES_ENTRY, max(len(content) - 2 * MAX_METADATA_BYTES, 0)) >= 0


def _of_an_export(export: ultralytics.Export | None, inputs: _Shapes, outputs: _Shapes) -> StatedTask:
    if export is None:
        return StatedTask()
    task = None
    if _takes_one_photo(inputs):
        task = export.task_for(outputs)
    return StatedTask(task, export.labels, export.images(outputs), export.imgsz, export.detector(outputs))


def _takes_one_photo(inputs: _Shapes) -> bool:
    if len(inputs) != 1 or len(inputs[0]) != 4:
        return False
    batch, first, _, last = inputs[0]
    return batch in (1, None) and not {first, last}.isdisjoint((1, 3))


def _of_tflite(file: NetworkFile) -> StatedTask:
    try:
        content = load(file.path, file.signature)
    except InputError:
        return StatedTask()
    inputs = [tensor.shape for tensor in content.inputs]
    outputs = [tensor.shape for tensor in content.outputs]
    texts = _appended_texts(file.path)
    for text in texts.values():
        if export := ultralytics.from_text(text, file.path.name):
            return _of_an_export(export, inputs, outputs)

    # TensorFlow's metadata has the labels in a text file, and may have others for further languages.
    lists = [text for name, text in texts.items() if name.endswith(".txt")]
    labels = {}
    if lists:
        labels = dict(enumerate(line.strip() for line in lists[0].rstrip().splitlines()))
    task = None
    if _takes_one_photo(inputs):
        task = _task_by_last_operator(content)
    return StatedTask(task, labels)


def _task_by_last_operator(file: Flatbuffer) -> str | None:
    if detection_operator(file):
        return "object-detection"
    (photo,) = file.inputs
    for operator in file.operators:
        gives_the_output = operator.code == "ARG_MAX" and list(operator.outputs) == list(file.outputs)
        if gives_the_output and operator.outputs[0].shape == photo.shape[:3]:
            return "semantic-segmentation"
    return None


def _appended_texts(path: Path) -> dict[str, str]:
    """The text files in the zip archive with which a TFLite file may end."""
    texts = {}
    try:
        with explain_os_errors(path), zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if not member.filename.endswith((".txt", ".json")):
                    continue
                if member.file_size > MAX_METADATA_BYTES:
                    raise InputError(
                        f'"{member.filename}" in {path.name} is over the limit of {MAX_METADATA_BYTES >> 20} MiB.',
                        "add --task tensors",
                    )
                texts[member.filename] = archive.read(member).decode("utf-8-sig", errors="replace")
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError, EOFError):
        return {}  # Most files have no archive, and weights can look like the end of one.
    return texts
