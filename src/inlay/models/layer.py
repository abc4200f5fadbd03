"""One decoder layer's weights, and the names under which the graphs read them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from inlay.graph.arrays import Floats
from inlay.graph.blocks import BlockMatrix

# This is the gain of a layer that scales the stream.
STREAM_GAIN = "stream"


@dataclass
class Layer:
    # Each projection's matrix is [outputs, inputs].
    matrices: dict[str, Floats]
    # A bias goes by the name of its projection, or by that of its LayerNorm.
    biases: dict[str, Floats]
    # A block's norms go by its `name` and its `post`, and a norm of each head goes by its projection.
    norms: dict[str, Floats]
    # These are a block's other weights, of any shape, such as a convolution's kernel or the decay of a state.
    parameters: dict[str, Floats] = field(default_factory=dict)
    # A gain is a single number, and goes by the tensor that it scales.
    gains: dict[str, Floats] = field(default_factory=dict)
    # These are the matrices that the source holds as integers.
    quantized: dict[str, BlockMatrix] = field(default_factory=dict)

    @classmethod
    def from_graph_weights(cls, weights: Mapping[str, Floats], index: int) -> Layer:
        layer = cls({}, {}, {})
        other_kinds = layer._other_than_matrices()
        for key, weight in weights.items():
            name, kind = key.removeprefix(f"layer{index}.").split(".")
            if kind == "weight":
                layer.matrices[name] = weight.T
            else:
                other_kinds[kind][name] = weight
        return layer

    def graph_weights(self, index: int) -> dict[str, Floats]:
        """The weights as the graph of layer `index` names and reads them."""
        weights = {}
        for name, matrix in self.matrices.items():
            weights[matrix_name(index, name)] = matrix.T
        for kind, arrays in self._other_than_matrices().items():
            for name, array in arrays.items():
                weights[f"layer{index}.{name}.{kind}"] = array
        return weights

    def project(self, name: str, rows: Floats) -> Floats:
        product = rows @ self.matrices[name].T
        if name in self.biases:
            return product + self.biases[name]
        return product

    def scale_outputs(self, name: str, factors: Floats) -> None:
        """Multiply a projection's outputs by `factors`, which are [outputs] or [heads, head size].

        If a norm of each head follows the projection, they go into that norm, so all heads must have the same.
        """
        if name in self.norms:
            self.norms[name] = self.norms[name] * factors[0]
            return
        self.matrices[name] = self.matrices[name] * factors.reshape(-1, 1)
        if name in self.biases:
            self.biases[name] = self.biases[name] * factors.ravel()

    def _other_than_matrices(self) -> dict[str, dict[str, Floats]]:
        """Each kind of weight, by the last word of its name in a graph."""
        return {"bias": self.biases, "norm": self.norms, "parameter": self.parameters, "gain": self.gains}


def matrix_name(layer: int, projection: str) -> str:
    return f"layer{layer}.{projection}.weight"
