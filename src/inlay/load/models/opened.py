"""Open any model that is a plain graph: an ONNX or TFLite file, a .pt2 file, or a published model."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.load.models.image_processors import stated_images
from inlay.load.models.network import DATA_FILES, NetworkFile, open_network, readable_name
from inlay.load.models.other_formats import refuse_by_files
from inlay.load.models.pretrained import Pretrained
from inlay.load.options import Detector
from inlay.load.pytorch.export import exported, require_packages
from inlay.load.pytorch.messages import ExportKind, ExportReply, Request, Wanted

Found = NetworkFile | Pretrained


@dataclass(frozen=True)
class Opened:
    file: NetworkFile
    model: ir.Model
    # This has what a published model's other files say.
    about: ExportReply = field(default_factory=ExportReply)
    # This is what a detector's own file says of its outputs.
    detector: Detector | None = None


def open_model(found: Found, wanted: Wanted) -> Opened:
    if isinstance(found, Pretrained):
        if found.onnx:
            return _open_onnx(found, found.onnx, wanted)
        return _export_checkpoint(found, wanted)
    if found.is_pt2:
        request = Request(kind="pt2", name=found.path.name, path=str(found.path.absolute()))
        return _export(found, request, [found.path])
    return Opened(found, _read(found))


def _open_onnx(model: Pretrained, file: NetworkFile, wanted: Wanted) -> Opened:
    about = ExportReply()
    if wanted.takes == "text":
        about.tokenizer = model.tokenizer()
    if wanted.takes == "photos" and wanted.reads_preprocessing:
        about.images = stated_images(model.config, model.image_processor, model.name)
    return Opened(file, _read(file), about)


def _export_checkpoint(model: Pretrained, wanted: Wanted) -> Opened:
    source = model.source
    kind: ExportKind = "transformers"
    if model.is_timm:
        kind = "timm"
    request = Request(kind=kind, name=model.name, path=str(source.folder.absolute()), wanted=wanted)
    require_packages(model.name, kind)  # A missing package is reported before the long download.
    weights = model.weight_files()
    if not weights:
        refuse_by_files(source.name, source.folder, source.revision)
        raise InputError(
            f"{model.name} has no safetensors weights, and Inlay opens no pickled ones, as they can run code.",
            "load it in PyTorch, and write it again with `save_pretrained`",
        )
    file = NetworkFile(model.name, weights[0], source.revision, source)
    return _export(file, request, [*weights, *model.describing_files()])


def _export(file: NetworkFile, request: Request, files: list[Path]) -> Opened:
    with exported(request, files, file.revision) as (path, about):
        model = _read(replace(file, path=path, hub=None))
    model.graph.name = readable_name(PurePath(file.name))
    model.meta[DATA_FILES] = files[1:]  # The source is the user's files, not the export.
    return Opened(file, model, about)


def _read(file: NetworkFile) -> ir.Model:
    with progress.step("read the model"):
        return open_network(file)
