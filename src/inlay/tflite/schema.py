"""TFLite's schema, which comes with LiteRT."""

import functools
import importlib.util
from types import ModuleType
from typing import Any

from inlay.errors import needs_micro_extra
from inlay.graph.arrays import Array

IDENTIFIER = b"TFL3"
# The NPUs' drivers need each constant to start at a multiple of this many bytes.
ALIGNMENT = 16
# Old runtimes read an operator's code from one signed byte.
LAST_OLD_CODE = 127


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
    """The members of one of the schema's enumerations, by their numbers."""
    names = {}
    for name, number in vars(getattr(schema(), enumeration)).items():
        if not name.startswith("_"):
            names[number] = name
    return names


def code_entry(code: str, version: int = 1, *, is_custom: bool = False) -> Any:
    """The schema's object for one entry in a file's table of operator codes."""
    if is_custom:
        number = schema().BuiltinOperator.CUSTOM
        custom_code = code
    else:
        number = getattr(schema().BuiltinOperator, code)
        custom_code = None
    return schema().OperatorCodeT(
        deprecatedBuiltinCode=min(number, LAST_OLD_CODE), customCode=custom_code, version=version, builtinCode=number
    )


def code_of(entry: Any) -> tuple[str, bool]:
    """An operator's name, and whether it is a custom one."""
    number = max(entry.builtinCode, entry.deprecatedBuiltinCode)  # Old files have only the second.
    code = names_in("BuiltinOperator").get(number, f"BUILTIN_{number}")
    if code != "CUSTOM":
        return code, False
    custom_code = entry.customCode or b"CUSTOM"
    return custom_code.decode(errors="replace"), True


def codes_in(content: bytes) -> list[tuple[str, bool]]:
    """A file's table of operator codes, which is read without parsing the rest."""
    model = schema().Model.GetRootAs(content, 0)
    codes = []
    for index in range(model.OperatorCodesLength()):
        entry = schema().OperatorCodeT.InitFromObj(model.OperatorCodes(index))
        codes.append(code_of(entry))
    return codes


class AlignedBuffer:
    """Stands in for the schema's own buffer, which would align its bytes to 4."""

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
