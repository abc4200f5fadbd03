"""The weights of an ONNX export, read from the nodes that hold them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import BlockMatrix, Matrix, as_floats, unpack
from inlay.load.models.onnx_file import read_tensor
from inlay.models.config import DecoderConfig
from inlay.models.layer import Layer


def unexpected(node: ir.Node | None, fault: str) -> InputError:
    place = "an input or a constant"
    if node:
        place = f'{node.op_type} node "{node.name}"'
    return InputError(
        f"in the export, {place} {fault}.",
        "Inlay takes Llama, Mistral, Qwen2, Qwen3 and Phi-3 models as onnxruntime-genai's model builder writes them, "
        "with GroupQueryAttention; or build from the safetensors model",
    )


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    if index >= len(node.inputs):
        return None
    value = node.inputs[index]
    if value is None or not value.name:
        return None
    return value


def constant_input(node: ir.Node, index: int) -> ir.TensorProtocol:
    value = optional_input(node, index)
    tensor = None
    if value is not None:
        tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise unexpected(node, f"has no constant as its input {index}")
    return tensor


def read_floats(tensor: ir.TensorProtocol) -> Floats:
    floats = read_tensor(tensor).astype(np.float32)
    if not np.isfinite(floats).all():
        raise InputError(f'tensor "{tensor.name}" of the export holds NaN or infinity.', "export the model again")
    return floats


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix [rows, columns] that a node holds: in floats, or in blocks if it has scales."""

    node: ir.Node
    data: ir.TensorProtocol
    rows: int
    columns: int
    transposed: bool = False
    scales: ir.TensorProtocol | None = None
    zero_points: ir.TensorProtocol | None = None
    bits: int = 0
    block_size: int = 0

    def __post_init__(self) -> None:
        if self.scales is None:
            return
        has_whole_bytes = self.block_size >= 8 and self.block_size % 8 == 0
        if self.bits not in (2, 4, 8) or not has_whole_bytes or min(self.rows, self.columns) < 1:
            raise unexpected(self.node, f"has {self.bits}-bit weights in blocks of {self.block_size}")
        blocks = self.rows * self._blocks_per_row
        if self.scales.size != blocks or self.data.nbytes * 8 != blocks * self.block_size * self.bits:
            raise unexpected(self.node, f"has weights or scales that do not fit its size, {self.rows} x {self.columns}")

    @property
    def _blocks_per_row(self) -> int:
        return math.ceil(self.columns / self.block_size)

    def read(self) -> Matrix:
        if self.scales is None:
            floats = read_floats(self.data)
            if self.transposed:
                return floats.T
            return floats
        codes = self._codes(self.data).reshape(self.rows, self._blocks_per_row, self.block_size)
        zero_points = self._read_zero_points()
        scales = read_floats(self.scales).reshape(self.rows, self._blocks_per_row)
        return BlockMatrix(codes, scales, zero_points, self.bits, self.columns)

    def _read_zero_points(self) -> Array:
        if self.zero_points is None:
            default = 2 ** (self.bits - 1)
            if self.data.dtype == ir.DataType.UINT4:
                default = 0
            return np.full((self.rows, self._blocks_per_row), default, np.uint8)
        zero_points = self._codes(self.zero_points)[:, : self._blocks_per_row]
        if zero_points.shape[1] != self._blocks_per_row:
            raise unexpected(self.node, "has too few zero points")
        return zero_points

    def _codes(self, tensor: ir.TensorProtocol) -> Array:
        """The tensor's codes as [rows, any], unsigned and one a byte. Zero points may also be floats."""
        if tensor.size % self.rows:
            raise unexpected(self.node, f'has a tensor "{tensor.name}" that does not fit its {self.rows} rows')
        array = read_tensor(tensor).reshape(self.rows, -1)
        if tensor.dtype == ir.DataType.UINT8:
            return unpack(array, self.bits)
        if tensor.dtype == ir.DataType.INT4:
            return (array.astype(np.int8) + 8).astype(np.uint8)
        if tensor.dtype == ir.DataType.UINT4:
            return array.astype(np.uint8)
        return array.astype(np.float32)


@dataclass(frozen=True)
class Projection:
    """Some rows of a matrix, as an export may hold several projections in one."""

    matrix: StoredMatrix
    rows: range
    bias: ir.TensorProtocol | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.columns

    def cut(self, start: int, count: int) -> Projection:
        return Projection(self.matrix, self.rows[start : start + count], self.bias)

    def read(self) -> Matrix:
        whole = self.matrix.read()
        rows = slice(self.rows.start, self.rows.stop)
        if isinstance(whole, BlockMatrix):
            return whole.take_rows(rows)
        return whole[rows]


@dataclass(frozen=True)
class ExportLayer:
    projections: dict[str, Projection]
    norms: dict[str, ir.TensorProtocol]


@dataclass(frozen=True)
class ExportWeights:
    config: DecoderConfig
    embedding_table: StoredMatrix
    layers: list[ExportLayer]
    final_norm_scale: ir.TensorProtocol
    head_projection: Projection

    @property
    def is_quantized(self) -> bool:
        projections = [self.head_projection]
        for layer in self.layers:
            projections.extend(layer.projections.values())
        return any(projection.matrix.scales is not None for projection in projections)

    def embedding(self) -> Matrix:
        return self.embedding_table.read()

    def final_norm(self) -> Floats:
        return read_floats(self.final_norm_scale)

    def head(self) -> Matrix:
        return self.head_projection.read()

    def layer(self, index: int) -> Layer:
        found = self.layers[index]
        norms = {name: read_floats(scale) for name, scale in found.norms.items()}
        layer = Layer({}, {}, norms)
        for name, projection in found.projections.items():
            stored = projection.read()
            layer.matrices[name] = as_floats(stored)
            if isinstance(stored, BlockMatrix):
                layer.quantized[name] = stored
            if projection.bias is not None:
                layer.biases[name] = read_floats(projection.bias)[projection.rows]
            elif name in self.config.specs[index].biased:  # The builder leaves out a bias that is all zeros.
                layer.biases[name] = np.zeros(len(projection.rows), np.float32)
        return layer
