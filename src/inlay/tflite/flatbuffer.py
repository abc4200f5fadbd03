"""From a TFLite file's bytes to plain objects, and back."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array
from inlay.graph.tensors import MAX_ELEMENTS
from inlay.tflite.objects import PACKED, RESOURCE, Flatbuffer, Operator, Tensor
from inlay.tflite.schema import IDENTIFIER, AlignedBuffer, code_entry, code_of, names_in, packed, schema

MAX_BYTES = 2**31 - 1
MAX_OPERATORS = 50_000
MAX_SUBGRAPHS = 256
MAX_AXES = 8
CONVERT_AGAIN = "copy the file again, or convert the model again"
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_TYPES = ("bool", "float16", "float32", *_INTEGERS, PACKED, RESOURCE)
_MOST_OPERANDS = 4096


def is_tflite(path: Path) -> bool:
    with explain_os_errors(path), path.open("rb") as file:
        return path.suffix.lower() == ".tflite" or file.read(8)[4:] == IDENTIFIER


def load(path: Path) -> Flatbuffer:
    with explain_os_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 2 GiB for a TFLite file.", "use a smaller model")
        content = path.read_bytes()
    refuse_lfs_pointer(path, content[:64])
    return from_bytes(content, str(path))


def from_bytes(content: bytes, name: str) -> Flatbuffer:
    """The file's first subgraph, and the others if it calls any, with every index, size and scale checked."""
    if content[4:8] != IDENTIFIER:
        found = content[4:8].decode("latin-1")
        what = f'a flatbuffer of the kind "{found}"' if found.isascii() and found.isalnum() else "something else"
        raise InputError(f"{name} is not a TFLite file; it is {what if content else 'empty'}.", CONVERT_AGAIN)
    try:
        return _parse(content)
    except (struct.error, AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        why = error.args[0] if isinstance(error, _FaultError) else "it points outside itself"
        raise InputError(f"{name} is truncated or damaged: {why}.", CONVERT_AGAIN) from None
    except NotImplementedError as error:
        raise InputError(f"in {name}, {error}, which Inlay cannot read.", "convert it to float or int8") from None


class _FaultError(ValueError):
    pass


def _numbers(vector: Any) -> list[int]:
    """The schema's accessors give None or 0 for a vector that is absent."""
    if not isinstance(vector, np.ndarray):
        return []
    if len(vector) > _MOST_OPERANDS:
        raise _FaultError(f"a list in it has {len(vector):,} entries")
    return list(vector.tolist())


def _entry(table: Any, vector: str, index: int) -> Any:
    if not 0 <= index < getattr(table, f"{vector}Length")():
        raise _FaultError(f"it has no entry {index} in its {vector.lower()}")
    return getattr(table, vector)(index)


def _parse(content: bytes) -> Flatbuffer:
    model = schema().Model.GetRootAs(content, 0)
    file = _GraphParser(content, model, 0).parse(MAX_OPERATORS)
    if not file.inputs or not file.outputs or not file.operators:
        raise _FaultError("it has no inputs, outputs or operators")
    if any(operator.called_subgraphs for operator in file.operators):
        if (count := model.SubgraphsLength()) > MAX_SUBGRAPHS:
            raise _FaultError(f"it claims {count:,} subgraphs, and the limit is {MAX_SUBGRAPHS}")
        room = MAX_OPERATORS - len(file.operators)
        for index in range(1, count):
            file.subgraphs.append(_GraphParser(content, model, index).parse(room))
            room -= len(file.subgraphs[-1].operators)
        if any(not 0 < index < count for operator in file.all_operators() for index in operator.called_subgraphs):
            raise _FaultError("an operator calls a subgraph that it does not have")
    return file


class _GraphParser:
    def __init__(self, content: bytes, model: Any, index: int) -> None:
        self._content = content
        self._model = model
        self._graph = _entry(model, "Subgraphs", index)
        self._tensors: dict[int, Tensor] = {}
        self._taken: set[str] = set()

    def parse(self, most_operators: int) -> Flatbuffer:
        graph = self._graph
        if graph.OperatorsLength() > most_operators:
            raise _FaultError(f"it claims more operators than the limit of {MAX_OPERATORS:,}")
        inputs = list(map(self._tensor, _numbers(graph.InputsAsNumpy())))
        outputs = list(map(self._tensor, _numbers(graph.OutputsAsNumpy())))
        return Flatbuffer(inputs, outputs, list(map(self._operator, range(graph.OperatorsLength()))))

    def _operator(self, index: int) -> Operator:
        stored = schema().OperatorT.InitFromObj(self._graph.Operators(index))
        kind = schema().OperatorCodeT.InitFromObj(_entry(self._model, "OperatorCodes", stored.opcodeIndex))
        code, is_custom = code_of(kind)
        options, table, number = stored.builtinOptions, "BuiltinOptions", stored.builtinOptionsType
        if not options:
            options, table, number = stored.builtinOptions2, "BuiltinOptions2", stored.builtinOptions2Type
        custom_options = None if stored.customOptions is None else bytes(stored.customOptions)
        if (start := stored.largeCustomOptionsOffset) > 1:  # They lie after the flatbuffer.
            custom_options = self._content[start : start + stored.largeCustomOptionsSize]
        operator = Operator(
            code,
            [None if each == -1 else self._tensor(each) for each in _numbers(stored.inputs)],
            list(map(self._tensor, _numbers(stored.outputs))),
            options and names_in(table)[number],
            dict(vars(options)) if options else {},
            kind.version,
            is_custom,
            custom_options,
            list(map(self._tensor, _numbers(stored.intermediates))),
        )
        operator.origin = operator.label
        return operator

    def _tensor(self, index: int) -> Tensor:
        if index in self._tensors:
            return self._tensors[index]
        stored = _entry(self._graph, "Tensors", index)
        name = (stored.Name() or b"").decode(errors="replace").replace("\0", "") or f"tensor_{index}"
        while name in self._taken:
            name += f"_{index}"
        self._taken.add(name)
        dtype = names_in("TensorType").get(stored.Type(), "of an unknown type").lower()
        if dtype not in _TYPES or stored.Sparsity():
            raise NotImplementedError(f'tensor "{name}" is {"sparse" if dtype in _TYPES else dtype}')
        shape = tuple(_numbers(stored.ShapeAsNumpy()))
        if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(max(s, 1) for s in shape) > MAX_ELEMENTS:
            raise _FaultError(f'tensor "{name}" has an impossible shape')
        open_axes = tuple(axis for axis, size in enumerate(_numbers(stored.ShapeSignatureAsNumpy())) if size < 0)
        tensor = Tensor(name, dtype, shape, open_axes=open_axes, is_variable=bool(stored.IsVariable()))
        if dtype != RESOURCE:
            if not tensor.is_variable:
                self._read_data(tensor, stored.Buffer())
            self._read_scales(tensor, stored.Quantization())
        return self._tensors.setdefault(index, tensor)

    def _read_data(self, tensor: Tensor, index: int) -> None:
        buffer = _entry(self._model, "Buffers", index)
        raw: Array | None = buffer.DataAsNumpy() if buffer.DataLength() else None
        if buffer.Offset() > 1:  # It lies after the flatbuffer.
            raw = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        if raw is not None and raw.size != tensor.bytes:
            raise _FaultError(f'tensor "{tensor.name}" has {raw.size:,} bytes, and its shape needs {tensor.bytes:,}')
        if tensor.dtype == PACKED:
            if raw is None:
                raise NotImplementedError(f'tensor "{tensor.name}" is computed in 4 bits')
            tensor.data = raw.copy()
        elif raw is not None or not tensor.bytes:
            tensor.data = np.frombuffer(b"" if raw is None else raw.tobytes(), tensor.dtype).reshape(tensor.shape)

    @staticmethod
    def _read_scales(tensor: Tensor, stored: Any) -> None:
        dtype = np.dtype("int8" if tensor.dtype == PACKED else tensor.dtype)
        if not stored or not stored.ScaleLength() or dtype.kind not in "iu":
            return
        scale = np.array(stored.ScaleAsNumpy())
        zero_point = np.array(stored.ZeroPointAsNumpy() if stored.ZeroPointLength() else [0])
        # Old converters give a bias the axis of its weights.
        tensor.axis = stored.QuantizedDimension() if len(tensor.shape) > 1 else 0
        limits = np.iinfo(dtype)
        fits = scale.size == 1 or (tensor.data is not None and tensor.shape[tensor.axis :][:1] == (scale.size,))
        fits = fits and zero_point.size in (1, scale.size) and (scale.size == 1 or tensor.axis >= 0)
        is_sound = np.isfinite(scale).all() and (scale.min() > 0 or (scale.min() == 0 and tensor.data is not None))
        if not fits or not is_sound or zero_point.min() < limits.min or zero_point.max() > limits.max:
            raise _FaultError(f'tensor "{tensor.name}" has impossible scales or zero points')
        tensor.scale = scale
        tensor.zero_point = np.broadcast_to(zero_point, scale.shape).astype(dtype)


def to_bytes(file: Flatbuffer) -> bytes:
    versions: dict[tuple[str, bool], int] = {}
    for each in file.all_operators():
        versions[each.code, each.is_custom] = max(versions.get((each.code, each.is_custom), 1), each.version)
    if unknown := [code for code, is_custom in versions if not is_custom and code.startswith("BUILTIN_")]:
        raise InputError(f"the operator {unknown[0]} is newer than the installed LiteRT.", "upgrade ai-edge-litert")
    buffers: list[Array | None] = [None]
    graphs = [_stored_graph(graph, list(versions), buffers) for graph in file.graphs]
    graphs[0].name = "main"
    if (size := sum(data.nbytes for data in buffers if data is not None)) > MAX_BYTES // 2:
        raise InputError(f"the weights take {size:,} bytes, too many for a microcontroller.", "use a smaller model")
    model = schema().ModelT(
        version=3,
        operatorCodes=[code_entry(code, version, is_custom=custom) for (code, custom), version in versions.items()],
        subgraphs=graphs,
        description="Written by Inlay",
        buffers=list(map(AlignedBuffer, buffers)),
    )
    return packed(model, size)


def _stored_graph(graph: Flatbuffer, codes: list[tuple[str, bool]], buffers: list[Array | None]) -> Any:
    """The schema's object for one subgraph. Its tensors' data are added to `buffers`."""
    tensors = graph.tensors
    index: dict[Tensor | None, int] = {tensor: number for number, tensor in enumerate(tensors)}
    stored = [_stored_tensor(tensor, len(buffers) + number) for number, tensor in enumerate(tensors)]
    buffers += [tensor.data for tensor in tensors]
    return schema().SubGraphT(
        tensors=stored,
        inputs=[index[tensor] for tensor in graph.inputs],
        outputs=[index[tensor] for tensor in graph.outputs],
        operators=[_stored_operator(each, codes.index((each.code, each.is_custom)), index) for each in graph.operators],
    )


def _stored_operator(operator: Operator, code: int, index: dict[Tensor | None, int]) -> Any:
    stored = schema().OperatorT(
        opcodeIndex=code,
        inputs=[index.get(tensor, -1) for tensor in operator.inputs],
        outputs=[index[tensor] for tensor in operator.outputs],
        intermediates=[index[tensor] for tensor in operator.intermediates] or None,
    )
    if operator.custom_options is not None:
        stored.customOptions = np.frombuffer(operator.custom_options, np.uint8)
    if name := operator.options_name:
        options = getattr(schema(), f"{name}T")(**operator.options)
        if hasattr(schema().BuiltinOptions, name):
            stored.builtinOptionsType, stored.builtinOptions = getattr(schema().BuiltinOptions, name), options
        else:
            stored.builtinOptions2Type, stored.builtinOptions2 = getattr(schema().BuiltinOptions2, name), options
    return stored


def _stored_tensor(tensor: Tensor, buffer: int) -> Any:
    quantization = None
    if tensor.scale is not None and tensor.zero_point is not None:
        quantization = schema().QuantizationParametersT(
            scale=tensor.scale.astype(np.float32).ravel(),
            zeroPoint=tensor.zero_point.astype(np.int64).ravel(),
            quantizedDimension=tensor.axis,
        )
    kind = getattr(schema().TensorType, tensor.dtype.upper())
    return schema().TensorT(
        list(tensor.shape), kind, buffer, tensor.name, quantization, tensor.is_variable, hasRank=True
    )
