"""One external data file, to which any number of graphs refer."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.blocks import pack_nibbles

_PAGE = 4096
# Smaller constants stay in the graph, where shape inference may need them.
_LEAST_STORED_BYTES = 1024


def content_digest(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def graph_digest(graph: ir.Graph) -> str:
    """A hash of the graph's inputs, weights and nodes, with their names."""
    digest = hashlib.sha256()
    for value in graph.inputs:
        digest.update(f"{value.name}{value.dtype}{value.shape}".encode())
    for name, value in graph.initializers.items():
        assert value.const_value is not None
        digest.update(f"{name}{content_digest(value.const_value.numpy())}".encode())
    for node in graph:
        digest.update(ir.serde.serialize_node(node).SerializeToString())
    return digest.hexdigest()


class WeightStore:
    """Tensors go to the file as they are added, so memory never holds more than the one in hand."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors: dict[str, ir.ExternalTensor] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def add(self, name: str, array: npt.NDArray[Any]) -> None:
        dtype = ir.DataType.from_numpy(array.dtype)
        if dtype.bitwidth == 4:
            packed = pack_nibbles(array.ravel())
        else:
            packed = np.ascontiguousarray(array)

        # Tensors of some size start on a page, so that a runtime can map them.
        alignment = 64
        if packed.nbytes >= 16 * _PAGE:
            alignment = _PAGE

        with self._path.open("ab") as file:
            padding = -file.tell() % alignment
            file.write(bytes(padding))
            offset = file.tell()
            file.write(packed.data)
        self._tensors[name] = ir.ExternalTensor(
            self._path.name,
            offset,
            packed.nbytes,
            dtype,
            shape=ir.Shape(array.shape),
            name=name,
            base_dir=self._path.parent,
        )

    def take_weights(self, graph: ir.Graph) -> None:
        """Name each of the graph's larger constants by its content, so that equal ones are stored once."""
        for name, value in list(graph.initializers.items()):
            tensor = value.const_value
            if tensor is None or tensor.dtype.bitwidth < 8 or tensor.nbytes < _LEAST_STORED_BYTES:
                continue
            array = np.ascontiguousarray(tensor.numpy())
            shared = f"weight_{content_digest(array)[:24]}"
            if shared not in self._tensors:
                self.add(shared, array)
            del graph.initializers[name]
            if shared not in graph.initializers:
                graph.register_initializer(ir.val(shared, const_value=self._tensors[shared]))
            value.replace_all_uses_with(graph.initializers[shared])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def __getitem__(self, name: str) -> ir.ExternalTensor:
        return self._tensors[name]
