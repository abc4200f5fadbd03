"""TFLite's schema, which comes with LiteRT."""

import functools
import importlib.util
from types import ModuleType
from typing import Any

from inlay.errors import needs_micro_extra
from inlay.graph.arrays import Array

IDENTIFIER = b"TFL3"
ALIGNMENT = 16  # of each constant, as the NPUs' drivers need it
LAST_OLD_CODE = 127  # of an operator, in the byte that old runtimes read


@functools.cache
def schema() -> ModuleType:
    try:
        return importlib.import_module("ai_edge_litert.schema_py_generated")
    except ImportError:
        raise needs_micro_extra("a TFLite file needs LiteRT") from None


def has_litert() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def require_litert() -> None:
    schema()


@functools.cache
def names_in(enumeration: str) -> dict[int, str]:
    return {number: name for name, number in vars(getattr(schema(), enumeration)).items() if name[0] != "_"}


def code_entry(code: str, version: int = 1, *, is_custom: bool = False) -> Any:
    number = getattr(schema().BuiltinOperator, "CUSTOM" if is_custom else code)
    return schema().OperatorCodeT(min(number, LAST_OLD_CODE), code if is_custom else None, version, number)


def code_of(entry: Any) -> tuple[str, bool]:
    """An operator's name, and whether it is a custom one."""
    number = max(entry.builtinCode, entry.deprecatedBuiltinCode)  # Old files have only the second.
    code = names_in("BuiltinOperator").get(number, f"BUILTIN_{number}")
    return ((entry.customCode or b"CUSTOM").decode(errors="replace"), True) if code == "CUSTOM" else (code, False)


def codes_in(content: bytes) -> list[tuple[str, bool]]:
    model = schema().Model.GetRootAs(content, 0)
    entries = (model.OperatorCodes(index) for index in range(model.OperatorCodesLength()))
    return [code_of(schema().OperatorCodeT.InitFromObj(entry)) for entry in entries]


class AlignedBuffer:
    """The schema's own class would align its bytes to 4."""

    def __init__(self, data: Array | None) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:  # noqa: N802
        vector = None
        if self._data is not None and self._data.size:
            builder.Prep(ALIGNMENT, self._data.nbytes)
            vector = builder.CreateByteVector(self._data.tobytes())
        schema().BufferStart(builder)
        if vector is not None:
            schema().BufferAddData(builder, vector)
        return schema().BufferEnd(builder)


def packed(model: Any, size: int) -> bytes:
    """The bytes of the schema's object for a model, which are about `size`."""
    builder = importlib.import_module("flatbuffers").Builder(size + 2**16)
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def unpacked(content: bytes) -> Any:
    """The schema's object for a compiler's output. It keeps the tensors' numbers, by which their places are planned."""
    model = schema().ModelT.InitFromPackedBuf(content, 0)
    model.buffers = [AlignedBuffer(buffer.data) for buffer in model.buffers]
    return model
