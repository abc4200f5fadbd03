"""Safetensors weights, in one file or in shards. Pickled checkpoints are never opened."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401  (Importing it gives NumPy bfloat16.)
import numpy as np
import safetensors

from inlay.errors import InputError, explain_os_errors
from inlay.files import read_json_object, refuse_lfs_pointer
from inlay.graph.arrays import Array, Floats

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_FLOAT_TYPES = ("BF16", "F16", "F32")


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights, whether or not they are there yet."""
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE_FILE]
    weight_map = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f'{folder / INDEX} has no "weight_map".', "fetch the file again")
    for name in weight_map.values():
        if not isinstance(name, str) or PureWindowsPath(name).name != name:
            raise InputError(
                f"{folder / INDEX} names the shard {name!r}, which is not a file of its own folder.",
                "keep the shards beside the index, and name them plainly",
            )
    return sorted(set(weight_map.values()))


class SafetensorsCheckpoint:
    """The headers are read at once and a tensor only on request, so memory never holds the model."""

    def __init__(
        self,
        folder: Path,
        shards: Sequence[str],
        where: str,
        may_be_integers: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for shard in shards:
            path = folder / shard
            if not path.is_file():
                raise _missing(shard, where)
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118  (It is not a dict.)
                    header = file.get_slice(name)
                    if header.get_dtype() not in _FLOAT_TYPES and not may_be_integers(name):
                        raise InputError(
                            f'tensor "{name}" in {path} has the type {header.get_dtype()}.',
                            "use a model saved in bf16, fp16 or fp32",
                        )
                    self.shapes[name] = tuple(header.get_shape())
                    self._paths[name] = path

    def stored(self, name: str) -> Array:
        """The tensor in the type that the file has."""
        with _opened(self._paths[name]) as file:
            tensor: Array = file.get_tensor(name)
        return tensor

    def read(self, name: str) -> Floats:
        return self._as_floats(name, self.stored(name))

    def read_columns(self, name: str, columns: slice) -> Floats:
        with _opened(self._paths[name]) as file:
            return self._as_floats(name, file.get_slice(name)[:, columns])

    def _as_floats(self, name: str, stored: Array) -> Floats:
        tensor = stored.astype(np.float32)
        if not np.isfinite(tensor).all():
            raise InputError(f'tensor "{name}" in {self._paths[name]} holds NaN or infinity.', "save the model again")
        return tensor


def _missing(shard: str, where: str) -> InputError:
    if shard != SINGLE_FILE:
        return InputError(f"{where} lacks {shard}, a shard that {INDEX} names.", "fetch the missing file")
    return InputError(
        f"{where} has neither {SINGLE_FILE} nor {INDEX}.",
        "save the model as safetensors; Inlay does not open pickled (.bin, .pt) or GGUF weights",
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with explain_os_errors(path):
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                yield file
        except safetensors.SafetensorError as error:
            with path.open("rb") as raw:
                refuse_lfs_pointer(path, raw.read(64))
            raise InputError(f"{path} is truncated or damaged ({error}).", "fetch the file again") from None
