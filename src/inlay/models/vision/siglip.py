"""SigLIP's vision tower as a float graph, with a connector that makes the decoder's rows of its patches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from inlay.graph.arrays import Floats
from inlay.models.encoder_layers import EncoderLayers
from inlay.models.vision.layout import ENCODER, LONGEST_EDGE, PIXELS, ROWS

WeightShapes = dict[str, tuple[int, ...]]
# This takes rows from the model's own space to that in which a back end holds the decoder's stream. It is linear.
IntoStream = Callable[[Floats], Floats]


class TowerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    hidden_size: int = Field(ge=1, le=2**16)
    intermediate_size: int = Field(3072, ge=1, le=2**18)
    num_hidden_layers: int = Field(12, ge=1, le=128)
    num_attention_heads: int = Field(ge=1, le=256)
    num_channels: Literal[3] = 3
    image_size: int = Field(224, ge=1, le=LONGEST_EDGE)
    patch_size: int = Field(ge=1, le=LONGEST_EDGE)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.hidden_size % self.num_attention_heads or self.image_size % self.patch_size:
            raise ValueError("the heads must divide the hidden size, and the patches the image's size")
        return self

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size

    def layers(self) -> list[str]:
        return [f"encoder.layers.{index}" for index in range(self.num_hidden_layers)]

    def weight_shapes(self) -> WeightShapes:
        width = self.hidden_size
        weights: WeightShapes = {"embeddings.patch_embedding": (width, 3, self.patch_size, self.patch_size)}
        for layer in self.layers():
            for name in ("q", "k", "v", "out"):
                weights[f"{layer}.self_attn.{name}_proj"] = (width, width)
            weights[f"{layer}.mlp.fc1"] = (self.intermediate_size, width)
            weights[f"{layer}.mlp.fc2"] = (width, self.intermediate_size)
            weights[f"{layer}.layer_norm1"] = (width,)
            weights[f"{layer}.layer_norm2"] = (width,)
        weights["post_layernorm"] = (width,)
        shapes: WeightShapes = {"embeddings.position_embedding.weight": (self.patches_across**2, width)}
        for module, shape in weights.items():
            shapes[f"{module}.weight"] = shape
            shapes[f"{module}.bias"] = shape[:1]
        return shapes


class Connector(ABC):
    """Makes one row of the decoder's from each square of neighbouring patches."""

    @abstractmethod
    def weight_shapes(self, width: int, patches: int, row_size: int) -> WeightShapes:
        """Its tensors, by their plain names in a checkpoint, for squares of so many patches."""

    @abstractmethod
    def graph(self, layers: EncoderLayers, squares: ir.Value, rows: int) -> tuple[ir.Value, Floats]:
        """From [1, rows, patches, width], the input of its last product, and that matrix as [inputs, row size]."""


@dataclass(frozen=True)
class PixelShuffle(Connector):
    """A square's patches are joined side by side, and projected."""

    matrix: str

    def weight_shapes(self, width: int, patches: int, row_size: int) -> WeightShapes:
        return {self.matrix: (row_size, patches * width)}

    def graph(self, layers: EncoderLayers, squares: ir.Value, rows: int) -> tuple[ir.Value, Floats]:
        return layers.reshape(squares, 1, rows, -1), layers.weights[self.matrix].T


@dataclass(frozen=True)
class NormedMean(Connector):
    """The mean of a square's patches goes through an RMS norm, whose scale is stored less 1, and is projected."""

    norm: str
    matrix: str

    def weight_shapes(self, width: int, patches: int, row_size: int) -> WeightShapes:
        return {self.norm: (width,), self.matrix: (width, row_size)}

    def graph(self, layers: EncoderLayers, squares: ir.Value, rows: int) -> tuple[ir.Value, Floats]:
        graph = layers.graph
        means = graph.op("ReduceMean", "connector.means", squares, graph.ints(2), keepdims=0)
        scale = graph.constant(self.norm, layers.weights[self.norm] + 1)
        normed = graph.op("RMSNormalization", "connector.normed", means, scale, axis=-1, epsilon=layers.epsilon)
        return normed, layers.weights[self.matrix]


def encoder_graph(
    tower: TowerConfig,
    connector: Connector,
    rows_across: int,
    weights: Mapping[str, Floats],
    into_stream: IntoStream | None = None,
) -> ir.Model:
    """From a tile's pixels to its rows. Nodes are named after the checkpoint's modules."""
    width = tower.hidden_size
    layers = EncoderLayers(ENCODER, width, weights, tower.layer_norm_eps)
    graph = layers.graph
    pixels = graph.input(PIXELS, (1, 3, tower.image_size, tower.image_size))

    stem = "embeddings.patch_embedding"
    kernel = layers.weight(f"{stem}.weight")
    patches = graph.op("Conv", stem, pixels, kernel, layers.weight(f"{stem}.bias"), strides=[tower.patch_size] * 2)
    patches = layers.reshape(graph.op("Transpose", f"{stem}.rows", patches, perm=[0, 2, 3, 1]), 1, -1, width)
    stream = graph.op("Add", "embeddings", patches, layers.weight("embeddings.position_embedding.weight"))
    for layer in tower.layers():
        normed = layers.norm(f"{layer}.layer_norm1", stream)
        stream = layers.add_self_attention(f"{layer}.self_attn", stream, normed, tower.num_attention_heads)
        wide = layers.linear(f"{layer}.mlp.fc1", layers.norm(f"{layer}.layer_norm2", stream))
        neurons = graph.op("Gelu", f"{layer}.mlp.gelu", wide, approximate="tanh")
        stream = graph.op("Add", f"{layer}.stream", stream, layers.linear(f"{layer}.mlp.fc2", neurons))

    side = tower.patches_across // rows_across
    rows = rows_across**2
    by_line = layers.reshape(layers.norm("post_layernorm", stream), rows_across, side, rows_across, side * width)
    by_square = graph.op("Transpose", "connector.squares", by_line, perm=[0, 2, 1, 3])
    joined, matrix = connector.graph(layers, layers.reshape(by_square, 1, rows, side * side, width), rows)
    if into_stream:
        matrix = into_stream(np.ascontiguousarray(matrix))
    graph.output(layers.product(ROWS, joined, matrix.T), (1, rows, matrix.shape[1]))
    return graph.model()
