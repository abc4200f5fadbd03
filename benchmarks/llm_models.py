"""Models that the language benchmarks make: a large random Llama, and one rounded by ONNX Runtime's own quantizer."""

import json
import logging
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.numpy import save_file

from inlay.graph.blocks import BlockMatrix, unpack
from inlay.load.llm import open_llm
from inlay.models.config_json import parse_config
from inlay.models.layer import Layer
from inlay.models.weights import CheckpointWeights

LARGE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 28,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def write_large_llama(folder: Path, like: str) -> None:
    """With the tokenizer and the other settings of `like`, a tied Llama."""
    source, random = open_llm(like), np.random.default_rng(0)
    settings = json.loads((source.source.folder / "config.json").read_text()) | LARGE
    config, weight_map = parse_config(settings, like), {}
    folder.mkdir(parents=True, exist_ok=True)

    def save(shard: str, shapes: dict[str, tuple[int, ...]]) -> None:
        made = {
            name: random.standard_normal(shape, np.float32) * shape[1] ** -0.5 if shape[1:] else np.ones(shape)
            for name, shape in shapes.items()
        }
        save_file({name: each.astype(ml_dtypes.bfloat16) for name, each in made.items()}, folder / shard)
        weight_map.update(dict.fromkeys(shapes, shard))

    table = config.vocab_size, config.hidden_size
    save("ends.safetensors", {"model.embed_tokens.weight": table, "model.norm.weight": (config.hidden_size,)})
    modules = {
        f"{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj": shape
        for name, shape in config.projection_shapes().items()
    } | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (config.hidden_size,))
    for layer in range(config.layers):
        save(f"{layer}.safetensors", {f"model.layers.{layer}.{name}.weight": each for name, each in modules.items()})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(settings))
    for name, content in source.tokenizer.files().items():
        (folder / name).write_bytes(content)


class RoundedByOnnxRuntime:
    """Every matrix as its MatMulNBitsQuantizer leaves it, at 4 bits in blocks of 32 with zero points."""

    def __init__(self, weights: CheckpointWeights) -> None:
        self._weights, self.config = weights, weights.config
        self.embedding, self.final_norm = weights.embedding, weights.final_norm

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
