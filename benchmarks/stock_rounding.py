"""A language model's weights as ONNX Runtime's own quantizer rounds them."""

import logging

import numpy as np
import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from inlay.graph.blocks import BlockMatrix, unpack
from inlay.models.layer import Layer
from inlay.models.weights import CheckpointWeights


class RoundedByOnnxRuntime:
    """Every matrix as its MatMulNBitsQuantizer leaves it, at 4 bits in blocks of 32 with zero points."""

    def __init__(self, weights: CheckpointWeights) -> None:
        self._weights = weights
        self.config = weights.config
        self.embedding = weights.embedding
        self.final_norm = weights.final_norm

    def layer(self, index: int) -> Layer:
        layer = self._weights.layer(index)
        layer.matrices = {name: _rounded(matrix) for name, matrix in layer.matrices.items()}
        return layer

    def head(self) -> np.ndarray:
        return _rounded(self._weights.head())


def _rounded(matrix: np.ndarray) -> np.ndarray:
    rows, columns = matrix.shape
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[1,{columns}] x) => (float[1,{rows}] y) {{y = MatMul(x, w)}}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix.T, "w"))
    logging.disable(logging.INFO)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=False)
    quantizer.process()
    graph = quantizer.model.model.graph
    held = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    codes, scales, zeros = (held[name] for name in graph.node[0].input[1:4])
    zeros = unpack(zeros.reshape(rows, -1), 4)[:, : columns // 32]
    return BlockMatrix(unpack(codes, 4), scales.reshape(rows, -1), zeros, 4, columns).dequantize()
