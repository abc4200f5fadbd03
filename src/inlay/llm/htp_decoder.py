"""The decoder in the form that costs Qualcomm's HTP the fewest cycles. It computes what `Decoder` does.

A tensor named "a#b" is a piece of the plain form's "a", and takes its encoding.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from inlay.llm.decoder import Decoder, score_tensors
from inlay.llm.interface import CacheTensor

MIRRORED_SCALE = "mirrored_unit_scale"


class HtpDecoder(Decoder):
    """Its cache holds each head's keys as columns, [head size, context], under the shape that values have: that spares
    transposing them all at every step, and onnxruntime-genai wants one shape for both."""

    def attention(self, layer: int, stream: ir.Value) -> ir.Value:
        """Each key head is a branch of its own, which the HTP's units can work on side by side."""
        graph, config, at = self.graph, self.config, f"layer{layer}"
        count, size, group = config.kv_heads, config.head_size, config.heads // config.kv_heads
        normed = self.stream_norm(f"{at}.attention", stream)
        queries, keys = (self.turned_heads(layer, name, normed) for name in ("q", "k"))
        k, v = CacheTensor("k", layer), CacheTensor("v", layer)
        keys = [graph.op("Identity", f"{k.new}#{index}", head) for index, head in enumerate(keys)]
        new_keys, past_keys = self.cache_edges(k, self.join(k.new, keys, axis=1))
        values = self.project_heads(layer, "v", normed, count)
        new_values, past_values = self.cache_edges(v, graph.op("Identity", v.new, values))
        if self.tokens == 1:
            new_keys = self.reshape(f"{k.new}#columns", new_keys, 1, count, size, 1)
        else:
            new_keys = graph.op("Transpose", f"{k.new}#columns", new_keys, perm=[0, 1, 3, 2])
        past_keys = self.reshape(f"{k.past}#columns", past_keys, 1, count, size, -1)
        all_keys = self.cut(f"{k.past}#", graph.op("Concat", f"{k.past}#all", past_keys, new_keys, axis=3), count, 1)
        all_values = graph.op("Concat", f"{v.past}#all", past_values, new_values, axis=2)
        mixed: list[ir.Value] = []
        for index, head_values in enumerate(self.cut(f"{v.past}#", all_values, count, 1)):
            rows = self.join(f"{at}.q.turned#group{index}", queries[index * group : (index + 1) * group], axis=2)
            scores, masked = (f"{name}#{index}" for name in score_tensors(layer))
            hidden = graph.op("Add", masked, graph.op("MatMul", scores, rows, all_keys[index]), self.mask)
            shares = graph.op("Softmax", f"{at}.attention#{index}", hidden, axis=-1)
            rows = graph.op("MatMul", f"{at}.mixed#{index}", shares, head_values)
            mixed += [rows] if self.tokens == 1 else self.cut(f"{at}.mixed#{index}.", rows, group, 2)
        merged = self.join(f"{at}.mixed#all", mixed, axis=1 if self.tokens == 1 else 3)
        return self.project(layer, "o", self.reshape(f"{at}.merged", merged, 1, -1, config.heads * size))

    def turned_heads(self, layer: int, projection: str, state: ir.Value) -> list[ir.Value]:
        """Each is [1, 1, tokens, head size]."""
        size, at = self.config.head_size, f"layer{layer}.{projection}"
        count = self.config.heads if projection == "q" else self.config.kv_heads
        rows, name = self.project(layer, projection, state), f"{at}.tokens"
        if self.config.family.qk_norm:
            heads, name = self.reshape(name, rows, 1, -1, count, size), f"{at}.normed"
            rows = self.norm(name, heads, self.graph.weight(f"{at}.norm", [size]))
        rows = self.reshape(f"{name}#rows", rows, 1, 1, -1, count * size)
        if projection == "q" or self.tokens == 1:
            return list(self.cut(f"{at}.turned#", self.turn(at, rows, count), count, 3))
        # A window's keys are the one case that is cheaper head by head.
        return [self.turn(at, head, 1, f"#{i}") for i, head in enumerate(self.cut(f"{name}#", rows, count, 3))]

    def stream_norm(self, at: str, stream: ir.Value) -> ir.Value:
        """The HTP's LayerNorm is so much faster than its RMSNorm that it pays to double the input. A row beside its
        own negative has a mean of zero, where the two norms are the same."""
        graph, name = self.graph, f"{at}.input"
        negated = graph.op("Neg", f"{stream.name}#negated", stream)
        mirrored = graph.op("Concat", f"{stream.name}#mirrored", stream, negated, axis=2)
        scale = graph.weight(MIRRORED_SCALE, [2 * self.config.hidden_size])
        both = graph.op("LayerNormalization", f"{name}#", mirrored, scale, axis=-1, epsilon=self.config.norm_epsilon)
        return self.cut(f"{name}#", both, 2, 2)[0]

    def cut(self, prefix: str, value: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
        names = [f"{prefix}{index}" for index in range(count)]
        return self.graph.multi_op("Split", names, value, axis=axis, num_outputs=count) if count > 1 else [value]

    def join(self, name: str, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(values) == 1:
            return self.reshape(name, values[0], 0, 0, 0, 0)
        return self.graph.op("Concat", name, *values, axis=axis)
