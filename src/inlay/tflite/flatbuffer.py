"""From a TFLite file's bytes to plain objects, and back."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.parse import DamagedFlatbufferError, parse, signatures_in
from inlay.tflite.schema import IDENTIFIER, AlignedBuffer, code_entry, packed, schema

MAX_BYTES = 2**31 - 1
CONVERT_AGAIN = "copy the file again, or convert the model again"
# The schema's accessors check nothing, and raise any of these when an offset is wrong.
_ACCESSOR_ERRORS = (struct.error, AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError)
# The index that stands for an optional input that is left out.
_NO_TENSOR = -1

# An operator's name, and whether it is a custom one.
_Code = tuple[str, bool]


def is_tflite(path: Path) -> bool:
    with explain_os_errors(path), path.open("rb") as file:
        return path.suffix.lower() == ".tflite" or file.read(8)[4:] == IDENTIFIER


def load(path: Path, signature: str | None = None) -> Flatbuffer:
    return from_bytes(_content(path), str(path), signature)


def signature_names(path: Path) -> list[str]:
    content = _content(path)
    with _explain_damage(content, str(path)):
        return list(dict.fromkeys(signature.name for signature in signatures_in(content)))


def from_bytes(content: bytes, name: str, signature: str | None = None) -> Flatbuffer:
    """The signature's subgraph, or else the first, and those that it calls. Every index, size and scale is checked."""
    with _explain_damage(content, name):
        return parse(content, signature)


def _content(path: Path) -> bytes:
    with explain_os_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 2 GiB for a TFLite file.", "use a smaller model")
        content = path.read_bytes()
    refuse_lfs_pointer(path, content[:64])
    return content


@contextlib.contextmanager
def _explain_damage(content: bytes, name: str) -> Iterator[None]:
    if content[4:8] != IDENTIFIER:
        raise InputError(f"{name} is not a TFLite file; it is {_what_it_is(content)}.", CONVERT_AGAIN)
    try:
        yield
    except DamagedFlatbufferError as error:
        raise InputError(f"{name} is truncated or damaged: {error}.", CONVERT_AGAIN) from None
    except _ACCESSOR_ERRORS:
        raise InputError(f"{name} is truncated or damaged: it points outside itself.", CONVERT_AGAIN) from None
    except NotImplementedError as error:
        raise InputError(f"in {name}, {error}, which Inlay cannot read.", "convert it to float or int8") from None


def _what_it_is(content: bytes) -> str:
    if not content:
        return "empty"
    identifier = content[4:8].decode("latin-1")
    if identifier.isascii() and identifier.isalnum():
        return f'a flatbuffer of the kind "{identifier}"'
    return "something else"


def to_bytes(file: Flatbuffer) -> bytes:
    versions = _highest_versions(file)
    code_entries = []
    for (code, is_custom), version in versions.items():
        if not is_custom and code.startswith("BUILTIN_"):
            raise InputError(f"the operator {code} is newer than the installed LiteRT.", "upgrade ai-edge-litert")
        code_entries.append(code_entry(code, version, is_custom=is_custom))

    # The schema keeps the first buffer empty.
    buffers: list[Array | None] = [None]
    graphs = []
    for graph in file.graphs:
        graphs.append(_stored_graph(graph, list(versions), buffers))
    graphs[0].name = "main"
    size = sum(data.nbytes for data in buffers if data is not None)
    if size > MAX_BYTES // 2:
        raise InputError(f"the weights take {size:,} bytes, too many for a microcontroller.", "use a smaller model")

    model = schema().ModelT(
        version=3,
        operatorCodes=code_entries,
        subgraphs=graphs,
        description="Written by Inlay",
        buffers=[AlignedBuffer(data) for data in buffers],
    )
    return packed(model, size)


def _highest_versions(file: Flatbuffer) -> dict[_Code, int]:
    versions: dict[_Code, int] = {}
    for operator in file.all_operators():
        code = (operator.code, operator.is_custom)
        versions[code] = max(versions.get(code, 1), operator.version)
    return versions


def _stored_graph(graph: Flatbuffer, codes: list[_Code], buffers: list[Array | None]) -> Any:
    """The schema's object for one subgraph. Its tensors' data are added to `buffers`."""
    indices: dict[Tensor | None, int] = {None: _NO_TENSOR}
    tensors = []
    for index, tensor in enumerate(graph.tensors):
        indices[tensor] = index
        tensors.append(_stored_tensor(tensor, len(buffers)))
        buffers.append(tensor.data)

    operators = []
    for operator in graph.operators:
        code_index = codes.index((operator.code, operator.is_custom))
        operators.append(_stored_operator(operator, code_index, indices))
    return schema().SubGraphT(
        tensors=tensors,
        inputs=[indices[tensor] for tensor in graph.inputs],
        outputs=[indices[tensor] for tensor in graph.outputs],
        operators=operators,
    )


def _stored_operator(operator: Operator, code_index: int, indices: dict[Tensor | None, int]) -> Any:
    stored = schema().OperatorT(
        opcodeIndex=code_index,
        inputs=[indices[tensor] for tensor in operator.inputs],
        outputs=[indices[tensor] for tensor in operator.outputs],
    )
    if operator.intermediates:
        stored.intermediates = [indices[tensor] for tensor in operator.intermediates]
    if operator.custom_options is not None:
        stored.customOptions = np.frombuffer(operator.custom_options, np.uint8)
    if name := operator.options_name:
        options = getattr(schema(), f"{name}T")(**operator.options)
        if hasattr(schema().BuiltinOptions, name):
            stored.builtinOptionsType = getattr(schema().BuiltinOptions, name)
            stored.builtinOptions = options
        else:
            stored.builtinOptions2Type = getattr(schema().BuiltinOptions2, name)
            stored.builtinOptions2 = options
    return stored


def _stored_tensor(tensor: Tensor, buffer_index: int) -> Any:
    quantization = None
    if tensor.scale is not None and tensor.zero_point is not None:
        quantization = schema().QuantizationParametersT(
            scale=tensor.scale.astype(np.float32).ravel(),
            zeroPoint=tensor.zero_point.astype(np.int64).ravel(),
            quantizedDimension=tensor.axis,
        )
    return schema().TensorT(
        shape=list(tensor.shape),
        type=getattr(schema().TensorType, tensor.dtype.upper()),
        buffer=buffer_index,
        name=tensor.name,
        quantization=quantization,
        isVariable=tensor.is_variable,
        hasRank=True,
    )
