"""Open an ONNX file whose weights may lie in external data, without reading them yet."""

import mmap
import os
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array

_EXPORT_AGAIN = "copy the folder again, or export the model again"


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """The file that `named_by` calls `name`, which must not lead out of `folder`, by its spelling or by a link."""
    if isinstance(name, str) and _is_relative_and_downwards(name):
        path = folder.joinpath(*PureWindowsPath(name).parts)
        real_path = path.resolve()
        # A hub cache links every file of a model into one folder of blobs.
        if real_path.is_relative_to(folder.resolve()) or real_path.is_relative_to(named_by.resolve().parent):
            return path
    raise InputError(
        f"{named_by} names the file {name!r}, which is outside the model's folder.",
        "keep a model's files in its own folder, and name them by relative paths",
    )


def _is_relative_and_downwards(name: str) -> bool:
    spelled = PureWindowsPath(name)  # This class reads both kinds of slash, and drives.
    if "\0" in name or not spelled.parts:
        return False
    return not spelled.anchor and ".." not in spelled.parts


def read_model(path: Path) -> ir.Model:
    with explain_os_errors(path), path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
        proto = onnx.ModelProto()
        try:
            if os.fstat(file.fileno()).st_size:  # Mapped, a large file is copied once, not twice.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as content:
                    proto.ParseFromString(content)
            model = ir.serde.deserialize_model(proto)
        except Exception as error:  # Protobuf's errors and the IR's have no common base.
            raise InputError(f"{path} is truncated, or is not an ONNX model ({error}).", _EXPORT_AGAIN) from None
    for tensor in external_tensors(model):
        tensor.base_dir = path.parent
    return model


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = []
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensors.append(value.const_value)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                tensors.append(attribute.value)
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def data_files(model: ir.Model, path: Path) -> dict[Path, int]:
    """Each external data file, and the size that it must have at least."""
    ends: dict[str, int] = {}
    for tensor in external_tensors(model):
        start = tensor.offset or 0
        location = str(tensor.location)
        if start < 0 or tensor.length not in (None, tensor.nbytes):
            raise InputError(f'tensor "{tensor.name}" of {path} has an impossible offset or length.', _EXPORT_AGAIN)
        ends[location] = max(ends.get(location, 0), start + tensor.nbytes)
    return {inside(path.parent, location, path): end for location, end in ends.items()}


def check_data_files(model: ir.Model, path: Path) -> None:
    for data, needed in data_files(model, path).items():
        if not data.is_file():
            raise InputError(f"{data} is missing; it holds the weights of {path.name}.", _EXPORT_AGAIN)
        size = data.stat().st_size
        if size < needed:
            raise InputError(
                f"{data} is short: it has {size:,} bytes, and {path.name} needs {needed:,}.", _EXPORT_AGAIN
            )


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    """A copy of the tensor's data. Mapped pages would count against memory until the model is closed."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.array(tensor.numpy())
    path = Path(tensor.base_dir).joinpath(*PureWindowsPath(tensor.location).parts)
    with explain_os_errors(path):
        raw = np.fromfile(path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    if tensor.dtype.bitwidth < 8:
        return np.asarray(ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape).numpy())
    return raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
