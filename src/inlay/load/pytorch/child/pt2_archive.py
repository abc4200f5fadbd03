"""Read the graph and the tensors of a .pt2 file as data.

`torch.export.load` is not used: it unpickles parts of the file, and evaluates others as Python.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch

from inlay.errors import InputError
from inlay.files import MAX_TEXT_BYTES, parse_json

SAVE_AGAIN = "save it again with `torch.export.save` of a recent PyTorch, or export it to ONNX"
_SCHEMA = 8
_HALVES_AND_DOUBLES = (torch.float16, torch.bfloat16, torch.float64)
# The keys are the types' numbers in the schema.
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    12: torch.bool,
    13: torch.bfloat16,
}


def computed_dtype(number: int) -> torch.dtype:
    """The float model, to which a bundle is held, computes in float32."""
    if _DTYPES[number] in _HALVES_AND_DOUBLES:
        return torch.float32
    return _DTYPES[number]


class Pt2Archive:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._zip = zipfile.ZipFile(path)
        # PyTorch does not compress, so no more than this can come out of a file that it wrote.
        self._bytes_left = 2 * path.stat().st_size + MAX_TEXT_BYTES
        graphs = [name for name in self._zip.namelist() if name.endswith("models/model.json")]
        if len(graphs) != 1:
            raise InputError(f"{self.name} does not hold one exported program.", SAVE_AGAIN)
        self._root = graphs[0].removesuffix("models/model.json")
        self.program = self._json("models/model.json")
        major = self.program["schema_version"]["major"]
        if major != _SCHEMA:
            raise InputError(f"{self.name} has schema {major}, and Inlay reads {_SCHEMA}.", SAVE_AGAIN)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The parameters, buffers and constants, by their names in the model."""
        tensors = {}
        for kind in ("weights", "constants"):
            storages: dict[str, bytearray] = {}  # Tied weights share one.
            for name, entry in self._json(f"data/{kind}/model_{kind}_config.json")["config"].items():
                if entry["use_pickle"]:
                    raise InputError(
                        f'"{name}" in {self.name} is a pickle, which can run code.',
                        "export the model with plain tensors for its weights",
                    )
                file = entry["path_name"]
                if file not in storages:
                    storages[file] = bytearray(self._read(f"data/{kind}/{file}"))
                tensors[name] = _tensor(storages[file], entry["tensor_meta"])
        return tensors

    def _json(self, member: str) -> Any:
        return parse_json(self._read(member).decode(), f"{member} of {self.name}")

    def _read(self, member: str) -> bytes:
        self._bytes_left -= self._zip.getinfo(self._root + member).file_size
        if self._bytes_left < 0:
            raise InputError(f"{self.name} is compressed, and would unpack to far more than its size.", SAVE_AGAIN)
        return self._zip.read(self._root + member)


def _tensor(storage: bytearray, meta: dict[str, Any]) -> torch.Tensor:
    dtype = _DTYPES[meta["dtype"]]
    sizes = [size["as_int"] for size in meta["sizes"]]
    strides = [stride["as_int"] for stride in meta["strides"]]
    if storage:
        flat = torch.frombuffer(storage, dtype=dtype)
    else:
        flat = torch.empty(0, dtype=dtype)
    view = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return view.contiguous().to(computed_dtype(meta["dtype"]))
