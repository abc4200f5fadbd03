"""The decoder in the form that costs Qualcomm's HTP the fewest cycles. It computes what the plain form does.

A tensor named "a#b" is a piece of the plain form's "a", and takes its encoding.
"""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.models import interface
from inlay.models.blocks.attention import SelfAttention, score_tensors
from inlay.models.blocks.block import Block
from inlay.models.decoder import DecoderBuilder

MIRRORED_SCALE = "mirrored_unit_scale"


class HtpDecoderBuilder(DecoderBuilder):
    """The cache holds each head's keys as columns, [head size, context], under the shape that values have: that spares
    transposing them all at every step, and onnxruntime-genai wants one shape for both."""

    def block(self, block: Block, layer: int, normed: ir.Value) -> ir.Value:
        if isinstance(block, SelfAttention):
            return self._attention(block, layer, normed)
        return super().block(block, layer, normed)

    def stream_norm(self, at: str, stream: ir.Value) -> ir.Value:
        """An RMS norm, as a LayerNorm of each row beside its own negative: the mean is then zero, and the two are the
        same. The HTP's LayerNorm is so much faster than its RMSNorm that it pays to double the input."""
        graph = self.graph
        name = f"{at}.input#"
        negated = graph.op("Neg", f"{stream.name}#negated", stream)
        mirrored = graph.op("Concat", f"{stream.name}#mirrored", stream, negated, axis=2)
        scale = graph.weight(MIRRORED_SCALE, [2 * self.config.hidden_size])
        both = graph.op("LayerNormalization", name, mirrored, scale, axis=-1, epsilon=self.config.norm_epsilon)
        return self._split(name, both, 2, 2)[0]

    def _attention(self, block: SelfAttention, layer: int, normed: ir.Value) -> ir.Value:
        """Attention with a branch for each key head, which the HTP's units can work on side by side."""
        graph = self.graph
        at = f"layer{layer}"
        count = self.config.kv_heads
        size = self.config.head_size
        group = self.config.heads // count
        queries, keys = (self._heads_with_rope(block, layer, name, normed) for name in ("q", "k"))
        k, v = interface.cache_tensors(range(layer, layer + 1))
        keys = [graph.op("Identity", f"{k.new}#{index}", head) for index, head in enumerate(keys)]
        new_keys = self._join(k.new, keys, axis=1)
        past_keys = self.exchange_with_cache(k, new_keys)
        new_values = graph.op("Identity", v.new, block.heads(self, layer, "v", normed))
        past_values = self.exchange_with_cache(v, new_values)

        if self.tokens == 1:
            new_keys = self.reshape(f"{k.new}#columns", new_keys, 1, count, size, 1)
        else:
            new_keys = graph.op("Transpose", f"{k.new}#columns", new_keys, perm=[0, 1, 3, 2])
        past_keys = self.reshape(f"{k.past}#columns", past_keys, 1, count, size, -1)
        all_keys = self._split(f"{k.past}#", graph.op("Concat", f"{k.past}#all", past_keys, new_keys, axis=3), count, 1)
        all_values = graph.op("Concat", f"{v.past}#all", past_values, new_values, axis=2)

        mixed: list[ir.Value] = []
        for index, head_values in enumerate(self._split(f"{v.past}#", all_values, count, 1)):
            rows = self._join(f"{at}.q.rope#group{index}", queries[index * group : (index + 1) * group], axis=2)
            scores_name, masked_name = (f"{name}#{index}" for name in score_tensors(layer))
            masked = graph.op("Add", masked_name, graph.op("MatMul", scores_name, rows, all_keys[index]), self.mask)
            probabilities = graph.op("Softmax", f"{at}.attention#{index}", masked, axis=-1)
            rows = graph.op("MatMul", f"{at}.mixed#{index}", probabilities, head_values)
            mixed += [rows] if self.tokens == 1 else self._split(f"{at}.mixed#{index}.", rows, group, 2)
        merged = self._join(f"{at}.mixed#all", mixed, axis=1 if self.tokens == 1 else 3)
        return self.project(layer, "o", self.reshape(f"{at}.merged", merged, 1, -1, self.config.heads * size))

    def _heads_with_rope(self, block: SelfAttention, layer: int, projection: str, normed: ir.Value) -> list[ir.Value]:
        """The query or key heads, each [1, 1, tokens, head size]."""
        size = self.config.head_size
        count = self.config.heads if projection == "q" else self.config.kv_heads
        at = f"layer{layer}.{projection}"
        name = f"{at}.normed" if block.qk_norm else f"{at}.tokens"
        rows = self.project(layer, projection, normed)
        if block.qk_norm:
            # A reshape must follow: at some shapes the HTP miscomputes a norm that feeds a broadcast Mul.
            heads = self.reshape(f"{at}.tokens", rows, 1, -1, count, size)
            rows = self.norm(name, heads, self.graph.weight(f"{at}.norm", [size]))
        rows = self.reshape(f"{name}#rows", rows, 1, 1, -1, count * size)
        if projection == "q" or self.tokens == 1:
            return list(self._split(f"{at}.rope#", self.apply_rope(at, rows, count), count, 3))
        # A window's keys are the one case that is cheaper head by head.
        return [self.apply_rope(at, head, 1, f"#{i}") for i, head in enumerate(self._split(f"{name}#", rows, count, 3))]

    def _split(self, prefix: str, value: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
        names = [f"{prefix}{index}" for index in range(count)]
        return self.graph.multi_op("Split", names, value, axis=axis, num_outputs=count) if count > 1 else [value]

    def _join(self, name: str, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(values) == 1:
            return self.reshape(name, values[0], 0, 0, 0, 0)
        return self.graph.op("Concat", name, *values, axis=axis)
