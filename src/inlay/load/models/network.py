"""Find a model that is one file, and open it if it is ONNX or TFLite."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from inlay import resources
from inlay.errors import InputError, explain_os_errors
from inlay.files import read_json_object, sha256_of_all
from inlay.graph.operators import is_standard
from inlay.graph.opsets import lower_opset
from inlay.graph.values import name_of, results
from inlay.load.models.onnx_file import check_data_files, data_files, external_tensors, read_model, read_tensor
from inlay.load.models.other_formats import refuse_by_content, refuse_by_suffix
from inlay.load.models.source import ADAPTER_CONFIG, CONFIG, GENAI_CONFIG, Source, open_source
from inlay.models.families import FAMILIES
from inlay.tflite.flatbuffer import is_tflite
from inlay.tflite.read import read_tflite

MAX_NODES = 200_000
_SUFFIXES = (".onnx", ".tflite", ".pt2")
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".ptl")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")
_PARTS_OF_AN_LLM = (".json", ".safetensors")
_EXPORT_AGAIN = "export the model again"
DATA_FILES = "data_files"


@dataclass(frozen=True)
class NetworkFile:
    # It is an absolute path, or a hub name followed by the file's path there.
    name: str
    path: Path
    revision: str | None = None
    hub: Source | None = None
    # These operators of a TFLite file are to be passed through.
    untouched: frozenset[str] = frozenset()
    # Of a TFLite file that has several signatures, this is the one that is meant.
    signature: str | None = None

    @functools.cached_property
    def is_tflite(self) -> bool:
        return is_tflite(self.path)

    @functools.cached_property
    def is_pt2(self) -> bool:
        """This is told by the content, as `torch.export.save` takes any name. A pickled file is refused."""
        with explain_os_errors(self.path), self.path.open("rb") as file:
            head = file.read(256)
        suffix = self.path.suffix.lower()
        is_zip = head.startswith(b"PK\x03\x04")
        if is_zip and b"data.pkl" not in head:
            return suffix in (".pt2", *_PICKLES) or b"/data/" in head
        is_bare_pickle = head.startswith(b"\x80") and suffix in _PICKLES
        if is_zip or is_bare_pickle:
            raise InputError(
                f"{self.path} is a pickled PyTorch file, which Inlay does not open, as it can run code.",
                "save the model with `torch.export.save`, or pass the module to inlay.build with example_inputs",
            )
        return False

    def sha256(self, model: ir.Model) -> str | None:
        """The hash of the opened `model`'s files, unless a hub's commit names their content already."""
        if self.revision:
            return None
        with explain_os_errors(self.path):
            return sha256_of_all([self.path, *model.meta.get(DATA_FILES, ())])


def names_a_file(name: str, revision: str | None) -> bool:
    path = Path(name).expanduser()
    with explain_os_errors(path):
        if revision is None and path.is_file():
            return True
        return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def find_network(model: str | os.PathLike[str], revision: str | None = None) -> NetworkFile | None:
    """The one file that `model` names, or None if it names something else, such as a language model."""
    name = os.fspath(model)
    path = Path(model).expanduser()
    with explain_os_errors(path):
        if revision is None and path.is_file():
            refuse_by_content(path)
            if path.suffix in _PARTS_OF_AN_LLM:
                return None
            return NetworkFile(os.path.abspath(path), path)  # noqa: PTH100
        if path.suffix.lower() in _SUFFIXES and not path.is_dir():
            return _on_the_hub(name, revision)
    source = open_source(model, (CONFIG, GENAI_CONFIG), revision)
    if _holds_a_language_model(source):
        return None
    source.fetch(_USUAL_FILES)
    for file in _USUAL_FILES:
        if source.has(file):
            return _file_of(source, file)
    if source.revision:
        return None

    files = [path.name for path in sorted(source.folder.iterdir()) if path.suffix in (".onnx", ".tflite")]
    if not files:
        return None
    if len(files) > 1:
        raise InputError(f"{name} holds several model files: {', '.join(files[:5])}.", "name the file itself")
    return _file_of(source, files[0])


def _holds_a_language_model(source: Source) -> bool:
    if source.has(CONFIG):
        model_type = read_json_object(source.folder / CONFIG).get("model_type")
        if isinstance(model_type, str) and model_type in FAMILIES:
            return True
    return source.has(GENAI_CONFIG) or source.has(ADAPTER_CONFIG)


def _on_the_hub(name: str, revision: str | None) -> NetworkFile:
    parts = PurePosixPath(name).parts
    if len(parts) < 3 or name.startswith((".", "/", "~")) or (revision is None and Path(parts[0]).exists()):
        raise InputError(f"there is no file {name}.", "check the path")
    repository = "/".join(parts[:2])
    file = "/".join(parts[2:])
    source = open_source(repository, [file], revision)
    if not source.has(file):
        raise InputError(f"{repository} has no file {file}.", "check the list of files on the model's page")
    return _file_of(source, file)


def _file_of(source: Source, file: str) -> NetworkFile:
    if source.revision:
        name = f"{source.name}/{file}"
    else:
        name = str(Path(source.name, file))
    return NetworkFile(name, source.folder / file, source.revision, source)


def open_network(file: NetworkFile) -> ir.Model:
    """The model as its file has it, but with its functions inlined, and its nodes named and in order."""
    path = file.path
    if file.is_tflite:
        return read_tflite(path, file.untouched, file.signature)
    with explain_os_errors(path):
        resources.require_memory(2 * path.stat().st_size, f"reading {path.name}", "its weights as external data")
    model = _read_onnx(path)
    data_sizes = data_files(model, path)
    if file.hub:
        file.hub.fetch([data.relative_to(file.hub.folder).as_posix() for data in data_sizes])
    check_data_files(model, path)
    model.meta[DATA_FILES] = list(data_sizes)
    resources.require_memory(sum(data_sizes.values()), f"reading {path.name}", "a part of this one")
    try:
        _read_weights(model, path)
        if model.functions:
            InlinePass()(model)
        _check_structure(model, path)
        lower_opset(model)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, NotImplementedError) as error:
        raise InputError(f"{path} is damaged: {str(error)[:200].rstrip('.')}.", _EXPORT_AGAIN) from None
    model.graph.name = readable_name(path)
    _name_nodes(model.graph)
    return model


def _read_onnx(path: Path) -> ir.Model:
    try:
        model = read_model(path)
        if not len(model.graph) or not model.graph.outputs or not model.opset_imports:
            raise InputError(f"{path} is empty, is truncated, or is not an ONNX model.", _EXPORT_AGAIN)
    except InputError:
        refuse_by_content(path)
        refuse_by_suffix(str(path))
        raise
    return model


def readable_name(path: PurePath) -> str:
    """The file's name as text. On Linux it may hold bytes that are not UTF-8, which no name in a model can."""
    return os.fsencode(path.name).decode(errors="replace")


def _read_weights(model: ir.Model, path: Path) -> None:
    """Read every tensor into memory, and refuse one that holds NaN."""
    external = {id(tensor) for tensor in external_tensors(model)}

    def checked(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if id(tensor) in external:
            array = read_tensor(tensor)
        else:
            array = tensor.numpy()
        if tensor.dtype.is_floating_point() and array.size and np.isnan(array.max()):
            raise InputError(f'weight "{name}" of {path} holds NaN.', "export the model again, from sound weights")
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        return ir.Tensor(array, tensor.dtype, name=name)

    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                value.const_value = checked(value.const_value, name)
                value.dtype = value.const_value.dtype
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in graph:
            for key, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and is_standard(node):
                    tensor = checked(attribute.value, name_of(node.outputs[0]))
                    node.attributes.add(ir.AttrTensor(key, tensor))


def _check_structure(model: ir.Model, path: Path) -> None:
    graph = model.graph
    if len(graph) > MAX_NODES:
        raise InputError(f"{path} has {len(graph):,} nodes, and the limit is {MAX_NODES:,}.", "export it in parts")
    # Old exporters list the weights among the inputs.
    graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
    nodes = list(ir.traversal.RecursiveGraphIterator(graph))
    for node in nodes:
        if not node.outputs or node.domain not in model.opset_imports:
            raise ValueError(f'node "{node.name}" has no output, or its domain "{node.domain}" is not imported')
    _check_values_are_made(graph, nodes)
    _check_names_are_text(model, nodes)
    graph.sort()


def _check_values_are_made(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    used: list[ir.Value | None] = []
    for node in nodes:
        used.extend(node.inputs)
    used.extend(graph.outputs)
    for value in used:
        if value is None:
            continue
        if value.producer() is None and value.const_value is None and not value.is_graph_input():
            raise ValueError(f'nothing makes the tensor "{value.name}"')


def _check_names_are_text(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Protobuf gives a string that is not UTF-8 as bytes."""
    graph = model.graph
    names: list[object] = [graph.name, *model.opset_imports]
    values = [*graph.inputs, *graph.initializers.values()]
    for node in nodes:
        names += [node.name, node.op_type]
        values.extend(node.outputs)
    names += [value.name for value in values]
    if any(isinstance(name, bytes) for name in names):
        raise ValueError("a name in it is not UTF-8 text")


def _name_nodes(graph: ir.Graph) -> None:
    """Name each node that has no name, or another's, after its operator and its output."""
    taken: set[str] = set()
    for node in graph:
        if not node.name or node.name in taken:
            outputs = list(results(node))
            node.name = f"{node.op_type}:"
            if outputs:
                node.name += name_of(outputs[0])
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)
