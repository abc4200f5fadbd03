"""One decoder layer's weights, and the names under which the graphs read them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from inlay.graph.arrays import Floats
from inlay.graph.blocks import BlockMatrix


@dataclass
class Layer:
    matrices: dict[str, Floats]  # [outputs, inputs], by projection
    biases: dict[str, Floats]  # by projection, or by the name of a LayerNorm
    norms: dict[str, Floats]  # a block's by its `name` and `post`, and head norms by projection
    gains: dict[str, Floats] = field(default_factory=dict)  # single numbers, by the tensor that they scale
    quantized: dict[str, BlockMatrix] = field(default_factory=dict)  # the matrices that the source holds as integers

    @classmethod
    def from_graph_weights(cls, weights: Mapping[str, Floats], index: int) -> Layer:
        layer = cls({}, {}, {})
        kinds = {"weight": layer.matrices, "bias": layer.biases, "norm": layer.norms, "gain": layer.gains}
        for key, weight in weights.items():
            name, kind = key.removeprefix(f"layer{index}.").split(".")
            kinds[kind][name] = weight.T
        return layer

    def graph_weights(self, index: int) -> dict[str, Floats]:
        """The weights as the graph of layer `index` names and reads them."""
        return {
            **{matrix_name(index, name): matrix.T for name, matrix in self.matrices.items()},
            **{f"layer{index}.{name}.bias": bias for name, bias in self.biases.items()},
            **{f"layer{index}.{name}.norm": scale for name, scale in self.norms.items()},
            **{f"layer{index}.{name}.gain": gain for name, gain in self.gains.items()},
        }

    def project(self, name: str, state: Floats) -> Floats:
        product = state @ self.matrices[name].T
        return product + self.biases[name] if name in self.biases else product


def matrix_name(layer: int, projection: str) -> str:
    return f"layer{layer}.{projection}.weight"
