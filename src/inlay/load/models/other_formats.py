"""Recognize a model in a format that Inlay does not read, and say what to give in its place."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from inlay.errors import InputError, explain_os_errors

_FROM_ITS_SOURCE = "give the model that it was converted from, as ONNX, TFLite, .pt2 or a `transformers` folder"
_CONVERT_TENSORFLOW = "convert it to TFLite with `tf.lite.TFLiteConverter`, or to ONNX with `tf2onnx`"
# Beside one of these, a file of another format is only a copy, and not what keeps a model from being read.
_USUAL_WEIGHTS = (".safetensors", ".onnx", ".tflite", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class _Format:
    name: str
    next_step: str
    suffixes: tuple[str, ...]
    # Every file of the format has one of these at `magic_offset`.
    magic_numbers: tuple[bytes, ...] = ()
    magic_offset: int = 0

    def refusal(self, what: str) -> InputError:
        return InputError(f"{what} {self.name}, which Inlay does not read.", self.next_step)


_FORMATS = (
    _Format(
        "a model in llama.cpp's GGUF format",
        "give the safetensors model that it was made from, as a folder or a hub name",
        (".gguf",),
        (b"GGUF",),
    ),
    _Format(
        "a model in the GGML format",
        "give the safetensors model that it was made from, as a folder or a hub name",
        (".ggml",),
        (b"lmgg", b"tjgg"),
    ),
    _Format("a Keras model", _CONVERT_TENSORFLOW, (".keras", ".h5", ".hdf5"), (b"\x89HDF\r\n",)),
    _Format("a TensorFlow model", _CONVERT_TENSORFLOW, (".pb",)),
    _Format(
        "a model in ONNX Runtime's ORT format", "give the .onnx file that it was made from", (".ort",), (b"ORTM",), 4
    ),
    _Format("an ExecuTorch program", "save the model with `torch.export.save`, as .pt2", (".pte",), (b"ET12",), 4),
    _Format("a Core ML model", _FROM_ITS_SOURCE, (".mlmodel", ".mlpackage", ".mlmodelc")),
    _Format("a TensorRT engine", _FROM_ITS_SOURCE, (".engine", ".plan", ".trt")),
    _Format("a Qualcomm DLC file", _FROM_ITS_SOURCE, (".dlc",)),
    _Format("a PaddlePaddle model", "convert it to ONNX with `paddle2onnx`", (".pdmodel", ".pdiparams")),
    _Format("a Caffe model", "convert it to ONNX", (".caffemodel",)),
    _Format("a Flax checkpoint", "give the same model with safetensors weights", (".msgpack",)),
    _Format("an archive", "unpack it, and name the model inside", (".zip", ".gz", ".tgz", ".tar"), (b"\x1f\x8b",)),
    _Format(
        "a web page",
        "download the model by the link to the file itself, and not that to its page",
        (),
        (b"<!DOCTYPE html", b"<!doctype html", b"<html"),
    ),
)


def refuse_by_content(path: Path) -> None:
    """Refuse a file by its first bytes. That is certain, so it can come before any attempt to read the file."""
    with explain_os_errors(path), path.open("rb") as file:
        head = file.read(64).lstrip(b"\r\n")
    for other in _FORMATS:
        if head.startswith(other.magic_numbers, other.magic_offset):
            raise other.refusal(f"{path} is")


def refuse_by_suffix(name: str) -> None:
    """Refuse a name by its suffix. That is only likely, so it is for a name that could not be read as anything else."""
    # The programs that run GGUF name one of a repository's files as OWNER/NAME-GGUF:Q4_K_M.
    spelled = re.sub(r"-gguf:\w+$", ".gguf", name.lower())
    for other in _FORMATS:
        if spelled.endswith(other.suffixes):
            raise other.refusal(f"{name} is, by its name,")


def refuse_by_files(name: str, folder: Path, revision: str | None) -> None:
    """Refuse a folder or a hub model that could not be read, by its files. It has a `revision` if it is on the hub."""
    files = sorted(_files_of(name, folder, revision))
    if any(file.endswith(_USUAL_WEIGHTS) for file in files):
        return
    for other in _FORMATS:
        for file in files:
            if any(part.lower().endswith(other.suffixes) for part in PurePosixPath(file).parts):
                raise other.refusal(f"{name} has {file}, by its name")


def _files_of(name: str, folder: Path, revision: str | None) -> Iterable[str]:
    # Without the list, the caller's own error stands. The hub client's errors have no common base.
    with contextlib.suppress(Exception):
        if revision is None:
            return [path.name for path in folder.iterdir()]
        import huggingface_hub

        return huggingface_hub.list_repo_files(name, revision=revision)
    return []
