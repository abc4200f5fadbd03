"""One external data file, to which any number of graphs refer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

_PAGE = 4096


class WeightStore:
    """Tensors go to the file as they are added, so memory never holds more than the one in hand."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors: dict[str, ir.ExternalTensor] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def add(self, name: str, array: npt.NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            # Tensors of some size start on a page, so that a runtime can map them.
            file.write(bytes(-file.tell() % (_PAGE if array.nbytes >= 16 * _PAGE else 64)))
            offset = file.tell()
            file.write(np.ascontiguousarray(array).data)
        self._tensors[name] = ir.ExternalTensor(
            self._path.name,
            offset,
            array.nbytes,
            ir.DataType.from_numpy(array.dtype),
            shape=ir.Shape(array.shape),
            name=name,
            base_dir=self._path.parent,
        )

    def __getitem__(self, name: str) -> ir.ExternalTensor:
        return self._tensors[name]
