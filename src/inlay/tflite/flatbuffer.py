"""A TFLite file as plain objects, and its bytes."""

import functools
import importlib.util
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from inlay.errors import InputError, explain_os_errors, needs_micro_extra
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.tensors import MAX_ELEMENTS

IDENTIFIER = b"TFL3"
ALIGNMENT = 16  # of each constant, as the NPUs' drivers need it
MAX_BYTES = 2**31 - 1
MAX_OPERATORS = 50_000
MAX_AXES = 8
NPU_OPERATORS = {"ethos-u": "Vela", "NeutronGraph": "NXP's converter", "edgetpu-custom-op": "the Edge TPU compiler"}
CONVERT_AGAIN = "copy the file again, or convert the model again"
_TYPES = ("bool", "float16", "float32", "int8", "int16", "int32", "int64", "uint8")
_MOST_OPERANDS = 4096
_LAST_OLD_CODE = 127


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: str  # NumPy's name
    shape: tuple[int, ...]
    data: Array | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    axis: int = 0  # along which the scale varies
    open_axes: tuple[int, ...] = ()  # whose size in `shape` is only a placeholder

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def weight(self) -> QuantizedWeight | None:
        """The tensor as a quantized weight, if it is one."""
        if self.data is None or self.scale is None or self.zero_point is None:
            return None
        if self.scale.size == 1:
            return QuantizedWeight(self.data, self.scale.reshape(()), self.zero_point.reshape(()))
        return QuantizedWeight(self.data, self.scale, self.zero_point, self.axis)


@dataclass(eq=False)
class Operator:
    code: str  # as the schema spells it, or a custom operator's own name
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options_name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    is_custom: bool = False


@dataclass
class Flatbuffer:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]

    @property
    def tensors(self) -> list[Tensor]:
        inner = (tensor for each in self.operators for tensor in (*each.inputs, *each.outputs) if tensor)
        return list(dict.fromkeys((*self.inputs, *inner, *self.outputs)))


@functools.cache
def _schema() -> ModuleType:
    try:
        return importlib.import_module("ai_edge_litert.schema_py_generated")
    except ImportError:
        raise needs_micro_extra("a TFLite file needs LiteRT") from None


def has_litert() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def require_litert() -> None:
    _schema()


@functools.cache
def _names(enumeration: str) -> dict[int, str]:
    return {number: name for name, number in vars(getattr(_schema(), enumeration)).items() if name[0] != "_"}


def is_tflite(path: Path) -> bool:
    with explain_os_errors(path), path.open("rb") as file:
        return path.suffix.lower() == ".tflite" or file.read(8)[4:] == IDENTIFIER


def load(path: Path) -> Flatbuffer:
    """The file's first subgraph, with every index, size and scale checked."""
    with explain_os_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 2 GiB for a TFLite file.", "use a smaller model")
        content = path.read_bytes()
    refuse_lfs_pointer(path, content[:64])
    if content[4:8] != IDENTIFIER:
        found = content[4:8].decode("latin-1")
        what = f'a flatbuffer of the kind "{found}"' if found.isascii() and found.isalnum() else "something else"
        raise InputError(f"{path} is not a TFLite file; it is {what if content else 'empty'}.", CONVERT_AGAIN)
    try:
        return _Parser(content).parse()
    except (struct.error, AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        why = error.args[0] if isinstance(error, _FaultError) else "it points outside itself"
        raise InputError(f"{path} is truncated or damaged: {why}.", CONVERT_AGAIN) from None
    except NotImplementedError as error:
        raise InputError(f"in {path}, {error}, which Inlay cannot read.", "convert it to float or int8") from None


class _FaultError(ValueError):
    pass


def _numbers(vector: Array | None) -> list[int]:
    if vector is not None and len(vector) > _MOST_OPERANDS:
        raise _FaultError(f"a list in it has {len(vector):,} entries")
    return [] if vector is None else list(vector.tolist())


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = _schema().Model.GetRootAs(content, 0)
        self._tensors: dict[int, Tensor] = {}
        self._taken: set[str] = set()

    def parse(self) -> Flatbuffer:
        self._graph = graph = self._entry(self._model, "Subgraphs", 0)
        if graph.OperatorsLength() > MAX_OPERATORS:
            raise _FaultError(f"it claims {graph.OperatorsLength():,} operators, and the limit is {MAX_OPERATORS:,}")
        if graph.InputsIsNone() or graph.OutputsIsNone() or not graph.OperatorsLength():
            raise _FaultError("it has no inputs, outputs or operators")
        inputs = list(map(self._tensor, _numbers(graph.InputsAsNumpy())))
        outputs = list(map(self._tensor, _numbers(graph.OutputsAsNumpy())))
        return Flatbuffer(inputs, outputs, list(map(self._operator, range(graph.OperatorsLength()))))

    @staticmethod
    def _entry(table: Any, vector: str, index: int) -> Any:
        if not 0 <= index < getattr(table, f"{vector}Length")():
            raise _FaultError(f"it has no entry {index} in its {vector.lower()}")
        return getattr(table, vector)(index)

    def _operator(self, index: int) -> Operator:
        stored = _schema().OperatorT.InitFromObj(self._graph.Operators(index))
        kind = self._entry(self._model, "OperatorCodes", stored.opcodeIndex)
        number = max(kind.BuiltinCode(), kind.DeprecatedBuiltinCode())  # Old files have only the second.
        code = _names("BuiltinOperator").get(number, f"BUILTIN_{number}")
        return Operator(
            (kind.CustomCode() or b"CUSTOM").decode(errors="replace") if code == "CUSTOM" else code,
            [None if each == -1 else self._tensor(each) for each in _numbers(stored.inputs)],
            list(map(self._tensor, _numbers(stored.outputs))),
            stored.builtinOptions and _names("BuiltinOptions")[stored.builtinOptionsType],
            dict(vars(stored.builtinOptions)) if stored.builtinOptions else {},
            kind.Version(),
            is_custom=code == "CUSTOM",
        )

    def _tensor(self, index: int) -> Tensor:
        if index in self._tensors:
            return self._tensors[index]
        stored = self._entry(self._graph, "Tensors", index)
        name = (stored.Name() or b"").decode(errors="replace").replace("\0", "") or f"tensor_{index}"
        while name in self._taken:
            name += f"_{index}"
        self._taken.add(name)
        dtype = _names("TensorType").get(stored.Type(), "of an unknown type").lower()
        if dtype not in _TYPES or stored.Sparsity():
            raise NotImplementedError(f'tensor "{name}" is {"sparse" if dtype in _TYPES else dtype}')
        shape = tuple(_numbers(None if stored.ShapeIsNone() else stored.ShapeAsNumpy()))
        if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(max(s, 1) for s in shape) > MAX_ELEMENTS:
            raise _FaultError(f'tensor "{name}" has an impossible shape')
        signature = _numbers(None if stored.ShapeSignatureIsNone() else stored.ShapeSignatureAsNumpy())
        tensor = Tensor(name, dtype, shape, open_axes=tuple(axis for axis, size in enumerate(signature) if size < 0))
        self._read_data(tensor, stored.Buffer())
        self._read_scales(tensor, stored.Quantization())
        return self._tensors.setdefault(index, tensor)

    def _read_data(self, tensor: Tensor, index: int) -> None:
        buffer = self._entry(self._model, "Buffers", index)
        raw = buffer.DataAsNumpy() if buffer.DataLength() else None
        if buffer.Offset() > 1:  # It lies after the flatbuffer.
            raw = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        if raw is not None and raw.size != tensor.bytes:
            raise _FaultError(f'tensor "{tensor.name}" has {raw.size:,} bytes, and its shape needs {tensor.bytes:,}')
        if raw is not None or not tensor.bytes:
            tensor.data = np.frombuffer(b"" if raw is None else raw.tobytes(), tensor.dtype).reshape(tensor.shape)

    @staticmethod
    def _read_scales(tensor: Tensor, stored: Any) -> None:
        if not stored or not stored.ScaleLength() or np.dtype(tensor.dtype).kind not in "iu":
            return
        scale = np.array(stored.ScaleAsNumpy())
        zero_point = np.array(stored.ZeroPointAsNumpy() if stored.ZeroPointLength() else [0])
        # Old converters give a bias the axis of its weights.
        tensor.axis = stored.QuantizedDimension() if len(tensor.shape) > 1 else 0
        limits = np.iinfo(tensor.dtype)
        fits = scale.size == 1 or (tensor.data is not None and tensor.shape[tensor.axis :][:1] == (scale.size,))
        fits = fits and zero_point.size in (1, scale.size) and (scale.size == 1 or tensor.axis >= 0)
        is_sound = np.isfinite(scale).all() and (scale.min() > 0 or (scale.min() == 0 and tensor.data is not None))
        if not fits or not is_sound or zero_point.min() < limits.min or zero_point.max() > limits.max:
            raise _FaultError(f'tensor "{tensor.name}" has impossible scales or zero points')
        tensor.scale = scale
        tensor.zero_point = np.broadcast_to(zero_point, scale.shape).astype(tensor.dtype)


class _AlignedBuffer:
    """The schema's own class would align its bytes to 4."""

    def __init__(self, data: Array | None) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        vector = None
        if self._data is not None and self._data.size:
            builder.Prep(ALIGNMENT, self._data.nbytes)
            vector = builder.CreateByteVector(self._data.tobytes())
        _schema().BufferStart(builder)
        if vector is not None:
            _schema().BufferAddData(builder, vector)
        return _schema().BufferEnd(builder)


def to_bytes(file: Flatbuffer) -> bytes:
    schema = _schema()
    tensors = file.tensors
    index: dict[Tensor | None, int] = {tensor: number for number, tensor in enumerate(tensors)}
    versions = {each.code: 1 for each in file.operators}
    for each in file.operators:
        versions[each.code] = max(versions[each.code], each.version)
    customs = {each.code for each in file.operators if each.is_custom}
    numbers = list(versions)
    operators = [
        schema.OperatorT(
            opcodeIndex=numbers.index(each.code),
            inputs=[index.get(tensor, -1) for tensor in each.inputs],
            outputs=[index[tensor] for tensor in each.outputs],
            builtinOptionsType=getattr(schema.BuiltinOptions, each.options_name or "NONE"),
            builtinOptions=each.options_name and getattr(schema, f"{each.options_name}T")(**each.options),
        )
        for each in file.operators
    ]
    graph = schema.SubGraphT(
        tensors=[_stored(tensor, index[tensor] + 1) for tensor in tensors],
        inputs=[index[tensor] for tensor in file.inputs],
        outputs=[index[tensor] for tensor in file.outputs],
        operators=operators,
        name="main",
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[_code(code, version, code in customs) for code, version in versions.items()],
        subgraphs=[graph],
        description="Written by Inlay",
        buffers=[_AlignedBuffer(None), *(_AlignedBuffer(tensor.data) for tensor in tensors)],
    )
    if (size := sum(tensor.bytes for tensor in tensors if tensor.data is not None)) > MAX_BYTES // 2:
        raise InputError(f"the weights take {size:,} bytes, too many for a microcontroller.", "use a smaller model")
    builder = importlib.import_module("flatbuffers").Builder(size + 2**16)
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def _code(code: str, version: int, is_custom: bool) -> Any:
    number = getattr(_schema().BuiltinOperator, "CUSTOM" if is_custom else code)
    return _schema().OperatorCodeT(min(number, _LAST_OLD_CODE), code if is_custom else None, version, number)


def _stored(tensor: Tensor, buffer: int) -> Any:
    schema = _schema()
    quantization = None
    if tensor.scale is not None and tensor.zero_point is not None:
        quantization = schema.QuantizationParametersT(
            scale=tensor.scale.astype(np.float32).ravel(),
            zeroPoint=tensor.zero_point.astype(np.int64).ravel(),
            quantizedDimension=tensor.axis,
        )
    kind = getattr(schema.TensorType, tensor.dtype.upper())
    return schema.TensorT(list(tensor.shape), kind, buffer, tensor.name, quantization, hasRank=True)
