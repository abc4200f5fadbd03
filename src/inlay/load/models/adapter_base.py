"""Hold the model that an adapter is merged into to the one that it was trained on.

Names cannot settle that, as a copy or a mirror has another. So the start of each tensor is compared. Of a model on the
hub only those bytes are fetched, and only for one layer.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import ml_dtypes
import numpy as np
from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.load.models.adapter import Adapter
from inlay.load.models.checkpoint import INDEX, shard_names
from inlay.load.models.source import ADAPTER_CONFIG, CONFIG, Source, open_source
from inlay.models.families import Names
from inlay.models.weights import plain_name

_COMPARED_VALUES = 4096
_LONGEST_HEADER = 100_000_000  # This is the limit of safetensors, in bytes.
_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
# A copy in bf16 or in fp16 is the same model. The first has 8 significant bits, and the second no step below 6e-8.
_RELATIVE_ROUNDING = 2**-7
_ABSOLUTE_ROUNDING = 1e-7


class _Entry(BaseModel):
    """What a safetensors header says of a tensor. Its one other entry, the metadata, has none of these."""

    dtype: str = ""
    shape: tuple[NonNegativeInt, ...] = ()
    data_offsets: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)


@dataclass(frozen=True)
class _Tensor:
    file: IO[bytes]
    offset: int
    entry: _Entry

    def first_values(self) -> Floats:
        dtype = np.dtype(_FLOATS[self.entry.dtype])
        count = min(math.prod(self.entry.shape), _COMPARED_VALUES)
        self.file.seek(self.offset)
        return np.frombuffer(self.file.read(count * dtype.itemsize), dtype, count).astype(np.float32)


def check_base(adapter: Adapter, given: Source, names: Names) -> list[str]:
    """Refuse a model whose weights differ from those of the adapter's base. Warn if they cannot be compared."""
    name = adapter.settings.base_model_name_or_path
    revision = adapter.settings.revision
    if not name or (name == given.name and revision in (None, given.revision)):
        return []
    try:
        base = open_source(name, (CONFIG, INDEX), revision)
        if (base.name, base.revision) == (given.name, given.revision):
            return []
        with progress.step("compare with the adapter's base"):
            differing = _differing_tensor(base, given, names)
    except Exception as error:  # The hub's errors and those of a damaged header have no common base.
        if isinstance(error, InputError):
            reason = error.cause
        else:
            reason = str(error).partition("\n")[0][:160]
        return [f"The adapter was trained on {name}, and {given.name} could not be compared with that: {reason}"]
    if differing:
        raise InputError(
            f"the adapter {adapter.source.name} was trained on {name}, and {given.name} is another model: "
            f'its "{differing}" has other values.',
            f"name {name} as the model; to merge the adapter into another all the same, "
            f'change "base_model_name_or_path" in its {ADAPTER_CONFIG}',
        )
    return []


def _differing_tensor(base: Source, given: Source, names: Names) -> str | None:
    with contextlib.ExitStack() as files:
        given_tensors = dict(_float_tensors(given, names, files))
        base_tensors = dict(_float_tensors(base, names, files))
        # A quantized checkpoint still has its norms in float. A table that has grown still has its first rows.
        shared = []
        for name, tensor in given_tensors.items():
            if name in base_tensors and tensor.entry.shape[1:] == base_tensors[name].entry.shape[1:]:
                shared.append(name)
        if not all(base.has(shard) for shard in shard_names(base.folder)):
            shared = _of_the_last_layer(shared)
        if not shared:
            raise ValueError("they have no tensor of floats in common.")
        for name in shared:
            given_values = given_tensors[name].first_values()
            base_values = base_tensors[name].first_values()
            count = min(len(given_values), len(base_values))
            if not np.allclose(given_values[:count], base_values[:count], _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING):
                return name
    return None


def _of_the_last_layer(tensors: list[str]) -> list[str]:
    """Each tensor costs a request to the hub. A fine-tune that changes only some layers changes the last ones."""
    by_layer: dict[int, list[str]] = {}
    for name in tensors:
        layer = re.search(r"\.(\d+)\.", name)
        if layer:
            by_layer.setdefault(int(layer[1]), []).append(name)
    if not by_layer:
        return tensors
    return by_layer[max(by_layer)]


def _float_tensors(source: Source, names: Names, files: contextlib.ExitStack) -> Iterator[tuple[str, _Tensor]]:
    """Each with its plain name. The safetensors library opens only whole files, so the headers are read here."""
    for shard in shard_names(source.folder):
        file = files.enter_context(_open(source, shard))
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(f"its {shard} is not a safetensors file.")
        header = TypeAdapter(dict[str, _Entry]).validate_json(file.read(length))
        data_start = 8 + length
        for saved_as, entry in header.items():
            name = plain_name(saved_as, names)
            if entry.dtype in _FLOATS and not re.fullmatch(names.unused, name):
                yield name, _Tensor(file, data_start + entry.data_offsets[0], entry)


def _open(source: Source, shard: str) -> IO[bytes]:
    path = source.folder / shard
    if source.revision is None or path.is_file():
        return path.open("rb")
    from huggingface_hub import HfFileSystem

    file: IO[bytes] = HfFileSystem().open(f"{source.name}@{source.revision}/{shard}", "rb", cache_type="none")
    return file
