"""The loss of a chat model at 4 bits: as Inlay builds it, and as ONNX Runtime's own quantizer rounds its weights."""

import logging

import numpy as np
import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from inlay.bundle.folder import Bundle
from inlay.graph.blocks import BlockMatrix, unpack
from inlay.load.models.llm import LlmSource, open_llm
from inlay.models.layer import Layer
from inlay.models.reference import FloatModel
from inlay.models.weights import CheckpointWeights
from inlay.tasklib.decoders.scoring import Passage, compare
from job import Cells, Job
from zoo_text import agreements

_DECODED_PER_WINDOW = 8


def inlay(job: Job) -> Cells:
    passages = _passages(job, open_llm(Bundle.open(job.bundle).manifest.source.name))
    return {"KL": f"{agreements(job, 'cpu', {'end': passages}, _DECODED_PER_WINDOW)['end'].kl:.3f}"}


def onnxruntime(job: Job) -> Cells:
    """Its activations stay in float."""
    source = open_llm(job.settings["rounded"])
    passages = _passages(job, source)
    sequences = [passage.tokens for passage in passages]
    rounded = FloatModel(RoundedByOnnxRuntime(source.weights())).logits(sequences)
    exact = FloatModel(source.weights()).logits(sequences)
    following = []
    for passage in passages:
        following += passage.following
    kls = [compare(*position).kl for position in zip(rounded, exact, following, strict=True)]
    return {"KL": f"{np.mean(kls):.3f}"}


def _passages(job: Job, source: LlmSource) -> list[Passage]:
    """These are the tokens on which Olive's result is scored."""
    ids = source.tokenizer.encode(job.wikitext.read_text(encoding="utf-8")[-20000:])
    return [Passage(ids[start : start + 256], ids[start + 1 : start + 257]) for start in range(0, 1024, 256)]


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
