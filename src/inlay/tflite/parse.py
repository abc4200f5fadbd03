"""Parse a TFLite flatbuffer, and check every index, size and scale in it.

A tensor of a type that Inlay cannot hold raises NotImplementedError.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inlay.graph.arrays import Array
from inlay.graph.tensors import MAX_ELEMENTS
from inlay.tflite.objects import PACKED, RESOURCE, Flatbuffer, Operator, Tensor
from inlay.tflite.schema import code_of, names_in, schema
from inlay.tflite.signatures import Signature, stored_signatures
from inlay.tflite.sparse import MAX_DENSE_BYTES, densified

MAX_OPERATORS = 50_000
MAX_SUBGRAPHS = 256
MAX_AXES = 8
_MOST_OPERANDS = 4096
_INTEGER_TYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_TYPES = ("bool", "float16", "float32", *_INTEGER_TYPES, PACKED, RESOURCE)


class DamagedFlatbufferError(Exception):
    """Its message says what is wrong, in words that can follow a colon."""


def signatures_in(content: bytes) -> list[Signature]:
    return stored_signatures(schema().Model.GetRootAs(content, 0), _MOST_OPERANDS)


def parse(content: bytes, signature_name: str | None = None) -> Flatbuffer:
    """The subgraph of that signature, or else the first, with those that it calls."""
    model = schema().Model.GetRootAs(content, 0)
    signature = Signature("", 0, {})
    for candidate in reversed(signatures_in(content)):
        if candidate.name == signature_name or (signature_name is None and candidate.subgraph == 0):
            signature = candidate
    parser = _GraphParser(content, model, signature.subgraph, signature.tensor_names)
    file = parser.parse(MAX_OPERATORS)
    if not file.inputs or not file.outputs or not file.operators:
        raise DamagedFlatbufferError("it has no inputs, outputs or operators")

    # The subgraphs are numbered anew, as those of other signatures are left out. The list grows as it is read.
    indices = [signature.subgraph]
    waiting = list(file.operators)
    for operator in waiting:
        for option in operator.subgraph_options:
            index = operator.options[option]
            if index == signature.subgraph or not 0 <= index < model.SubgraphsLength():
                raise DamagedFlatbufferError("an operator calls a subgraph that it does not have")
            if index not in indices:
                if len(indices) == MAX_SUBGRAPHS:
                    raise DamagedFlatbufferError(f"it calls more subgraphs than the limit of {MAX_SUBGRAPHS}")
                indices.append(index)
                file.subgraphs.append(_GraphParser(content, model, index, {}).parse(MAX_OPERATORS - len(waiting)))
                waiting += file.subgraphs[-1].operators
            operator.options[option] = indices.index(index)
    return file


class _GraphParser:
    def __init__(self, content: bytes, model: Any, index: int, signature_names: Mapping[int, str]) -> None:
        self._content = content
        self._model = model
        self._graph = _entry(model, "Subgraphs", index)
        self._parsed_tensors: dict[int, Tensor] = {}
        self._taken_names: set[str] = set()
        self._signature_names = signature_names
        self._densified_bytes = 0

    def parse(self, most_operators: int) -> Flatbuffer:
        count = self._graph.OperatorsLength()
        if count > most_operators:
            raise DamagedFlatbufferError(f"it claims more operators than the limit of {MAX_OPERATORS:,}")
        inputs = self._tensors(self._graph.InputsAsNumpy())
        outputs = self._tensors(self._graph.OutputsAsNumpy())
        operators = [self._operator(index) for index in range(count)]
        return Flatbuffer(inputs, outputs, operators)

    def _operator(self, index: int) -> Operator:
        stored = schema().OperatorT.InitFromObj(self._graph.Operators(index))
        stored_code = schema().OperatorCodeT.InitFromObj(_entry(self._model, "OperatorCodes", stored.opcodeIndex))
        code, is_custom = code_of(stored_code)

        inputs: list[Tensor | None] = []
        for tensor_index in _numbers(stored.inputs):
            if tensor_index == -1:
                inputs.append(None)
            else:
                inputs.append(self._tensor(tensor_index))
        outputs = self._tensors(stored.outputs)
        options_name, options = _builtin_options(stored)

        operator = Operator(
            code,
            inputs,
            outputs,
            options_name=options_name,
            options=options,
            version=stored_code.version,
            is_custom=is_custom,
            custom_options=self._custom_options(stored),
            intermediates=self._tensors(stored.intermediates),
        )
        operator.origin = operator.label
        return operator

    def _custom_options(self, stored: Any) -> bytes | None:
        start = stored.largeCustomOptionsOffset
        if start > 1:  # They lie after the flatbuffer.
            return self._content[start : start + stored.largeCustomOptionsSize]
        if stored.customOptions is None:
            return None
        return bytes(stored.customOptions)

    def _tensors(self, indices: Any) -> list[Tensor]:
        return [self._tensor(index) for index in _numbers(indices)]

    def _tensor(self, index: int) -> Tensor:
        if index in self._parsed_tensors:
            return self._parsed_tensors[index]
        stored = _entry(self._graph, "Tensors", index)
        name = self._unique_name(stored, index)

        dtype = names_in("TensorType").get(stored.Type(), "of an unknown type").lower()
        if dtype not in _TYPES:
            raise NotImplementedError(f'tensor "{name}" is {dtype}')
        shape = tuple(_numbers(stored.ShapeAsNumpy()))
        if not _is_possible_shape(shape):
            raise DamagedFlatbufferError(f'tensor "{name}" has an impossible shape')
        signature = _numbers(stored.ShapeSignatureAsNumpy())
        open_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)

        tensor = Tensor(name, dtype, shape, open_axes=open_axes, is_variable=bool(stored.IsVariable()))
        tensor.signature_name = self._signature_names.get(index)
        if stored.Sparsity():
            self._read_sparse_data(tensor, stored)
        elif dtype != RESOURCE and not tensor.is_variable:
            self._read_data(tensor, stored.Buffer())
        if dtype != RESOURCE:
            _read_scales(tensor, stored.Quantization())
        self._parsed_tensors[index] = tensor
        return tensor

    def _unique_name(self, stored: Any, index: int) -> str:
        stored_name: bytes = stored.Name() or b""
        name = stored_name.decode(errors="replace").replace("\0", "")
        if not name:
            name = f"tensor_{index}"
        while name in self._taken_names:
            name += f"_{index}"
        self._taken_names.add(name)
        return name

    def _read_data(self, tensor: Tensor, buffer_index: int) -> None:
        raw = self._buffer(buffer_index)
        if raw is None:
            if tensor.dtype == PACKED:
                raise NotImplementedError(f'tensor "{tensor.name}" is computed in 4 bits')
            if tensor.bytes == 0:  # A tensor with no elements is a constant that needs no buffer.
                tensor.data = np.frombuffer(b"", tensor.dtype).reshape(tensor.shape)
        elif raw.size != tensor.bytes:
            raise DamagedFlatbufferError(
                f'tensor "{tensor.name}" has {raw.size:,} bytes, and its shape needs {tensor.bytes:,}'
            )
        elif tensor.dtype == PACKED:
            tensor.data = raw.copy()
        else:
            tensor.data = np.frombuffer(raw.tobytes(), tensor.dtype).reshape(tensor.shape)

    def _read_sparse_data(self, tensor: Tensor, stored: Any) -> None:
        self._densified_bytes += tensor.bytes
        if self._densified_bytes > MAX_DENSE_BYTES:
            raise DamagedFlatbufferError(f"its sparse tensors claim more than the limit of {MAX_DENSE_BYTES >> 30} GiB")
        if tensor.dtype in (PACKED, RESOURCE):
            raise NotImplementedError(f'tensor "{tensor.name}" is sparse, and {tensor.dtype}')
        raw = self._buffer(stored.Buffer())
        values = np.frombuffer(b"" if raw is None else raw.tobytes(), tensor.dtype)
        try:
            tensor.data = densified(values, tensor.shape, schema().SparsityParametersT.InitFromObj(stored.Sparsity()))
        except (ValueError, IndexError):
            raise DamagedFlatbufferError(f'the indices of the sparse tensor "{tensor.name}" do not fit it') from None

    def _buffer(self, index: int) -> Array | None:
        buffer = _entry(self._model, "Buffers", index)
        raw: Array | None = None
        if buffer.DataLength():
            raw = buffer.DataAsNumpy()
        if buffer.Offset() > 1:  # It lies after the flatbuffer.
            raw = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return raw


def _numbers(vector: Any) -> list[int]:
    """The schema's accessors give None or 0 for a vector that is absent."""
    if not isinstance(vector, np.ndarray):
        return []
    if len(vector) > _MOST_OPERANDS:
        raise DamagedFlatbufferError(f"a list in it has {len(vector):,} entries")
    return list(vector.tolist())


def _entry(table: Any, vector: str, index: int) -> Any:
    length = getattr(table, f"{vector}Length")()
    if not 0 <= index < length:
        raise DamagedFlatbufferError(f"it has no entry {index} in its {vector.lower()}")
    return getattr(table, vector)(index)


def _builtin_options(stored: Any) -> tuple[str | None, dict[str, Any]]:
    """The name of an operator's table of options, and its fields. The schema has two unions of such tables."""
    if stored.builtinOptions:
        return names_in("BuiltinOptions")[stored.builtinOptionsType], dict(vars(stored.builtinOptions))
    if stored.builtinOptions2:
        return names_in("BuiltinOptions2")[stored.builtinOptions2Type], dict(vars(stored.builtinOptions2))
    return None, {}


def _is_possible_shape(shape: tuple[int, ...]) -> bool:
    if len(shape) > MAX_AXES or min(shape, default=0) < 0:
        return False
    # An empty axis must not hide the size of the others.
    return math.prod(max(size, 1) for size in shape) <= MAX_ELEMENTS


def _read_scales(tensor: Tensor, stored: Any) -> None:
    if tensor.dtype == PACKED:
        dtype = "int8"
    else:
        dtype = tensor.dtype
    if not stored or not stored.ScaleLength() or dtype not in _INTEGER_TYPES:
        return
    scale = np.array(stored.ScaleAsNumpy())
    if stored.ZeroPointLength():
        zero_point = np.array(stored.ZeroPointAsNumpy())
    else:
        zero_point = np.array([0])
    if len(tensor.shape) > 1:  # Old converters give a bias the axis of its weights.
        tensor.axis = stored.QuantizedDimension()

    if not _are_possible_scales(scale, tensor) or not _are_possible_zero_points(zero_point, scale.size, dtype):
        raise DamagedFlatbufferError(f'tensor "{tensor.name}" has impossible scales or zero points')
    tensor.scale = scale
    tensor.zero_point = np.broadcast_to(zero_point, scale.shape).astype(dtype)


def _are_possible_scales(scale: Array, tensor: Tensor) -> bool:
    """Only a constant may have a scale for each channel, or a scale of 0."""
    if not np.isfinite(scale).all() or scale.min() < 0:
        return False
    if tensor.data is None:
        return scale.size == 1 and bool(scale.min() > 0)
    if scale.size == 1:
        return True
    return 0 <= tensor.axis < len(tensor.shape) and tensor.shape[tensor.axis] == scale.size


def _are_possible_zero_points(zero_point: Array, scale_count: int, dtype: str) -> bool:
    if zero_point.size not in (1, scale_count):
        return False
    limits = np.iinfo(dtype)
    return bool(limits.min <= zero_point.min() and zero_point.max() <= limits.max)
