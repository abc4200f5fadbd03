"""The layers of a transformer with LayerNorms and biases, as nodes of a float graph that holds its weights."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import GraphBuilder


class EncoderLayers:
    """The residual stream is [1, positions, width]. Nodes are named after the checkpoint's modules."""

    def __init__(self, name: str, width: int, weights: Mapping[str, Floats], epsilon: float) -> None:
        self.graph = GraphBuilder(name)
        self.width = width
        self.weights = weights
        self.epsilon = epsilon

    def weight(self, name: str) -> ir.Value:
        return self.graph.constant(name, self.weights[name])

    def product(self, name: str, x: ir.Value, matrix: Floats, bias: Floats | None = None) -> ir.Value:
        """Multiply by a matrix of [outputs, inputs], and add any bias."""
        graph = self.graph
        columns = graph.constant(f"{name}.weight", np.ascontiguousarray(matrix.T))
        if bias is None:
            return graph.op("MatMul", name, x, columns)
        product = graph.op("MatMul", f"{name}.product", x, columns)
        return graph.op("Add", name, product, graph.constant(f"{name}.bias", bias))

    def linear(self, module: str, x: ir.Value) -> ir.Value:
        return self.product(module, x, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias"))

    def queries(self, module: str, normed: ir.Value, heads: int) -> ir.Value:
        """Project the queries, with the scale of the scores folded in."""
        scale = (self.width // heads) ** -0.5
        matrix = self.weights[f"{module}.q_proj.weight"] * scale
        bias = self.weights[f"{module}.q_proj.bias"] * scale
        return self.product(f"{module}.q_proj", normed, matrix, bias)

    def norm(self, module: str, x: ir.Value) -> ir.Value:
        scale = self.weight(f"{module}.weight")
        bias = self.weight(f"{module}.bias")
        return self.graph.op("LayerNormalization", module, x, scale, bias, axis=-1, epsilon=self.epsilon)

    def reshape(self, x: ir.Value, *shape: int, name: str | None = None) -> ir.Value:
        return self.graph.op("Reshape", name or f"{x.name}.shaped", x, self.graph.ints(*shape))

    def attend(self, at: str, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """Attention with no scale of its own, over keys that are columns."""
        graph = self.graph
        scores = graph.op("MatMul", f"{at}.scores", q, k)
        if mask:
            scores = graph.op("Add", f"{at}.masked", scores, mask)
        probabilities = graph.op("Softmax", f"{at}.probabilities", scores, axis=-1)
        return graph.op("MatMul", f"{at}.mixed", probabilities, v)

    def add_attention(self, module: str, stream: ir.Value, mixed: ir.Value) -> ir.Value:
        merged = self.reshape(mixed, 1, -1, self.width)
        return self.graph.op("Add", f"{module}.stream", stream, self.linear(f"{module}.out_proj", merged))

    def add_self_attention(self, module: str, stream: ir.Value, normed: ir.Value, count: int) -> ir.Value:
        """A branch for each of `count` heads, as all their scores at once would spill from an NPU's fast memory."""
        graph = self.graph

        def heads(x: ir.Value, axis: int) -> Sequence[ir.Value]:
            return graph.multi_op("Split", [f"{x.name}.{i}" for i in range(count)], x, axis=axis, num_outputs=count)

        q = self.queries(module, normed, count)
        k = self.linear(f"{module}.k_proj", normed)
        v = self.linear(f"{module}.v_proj", normed)
        columns = graph.op("Transpose", f"{k.name}.columns", k, perm=[0, 2, 1])
        q_heads = heads(q, 2)
        k_heads = heads(columns, 1)
        v_heads = heads(v, 2)
        mixed = []
        for head in range(count):
            mixed.append(self.attend(f"{module}.head{head}", q_heads[head], k_heads[head], v_heads[head]))
        return self.add_attention(module, stream, graph.op("Concat", f"{module}.merged", *mixed, axis=2))
