"""The decoder in the form that costs Qualcomm's HTP the fewest cycles. It computes what the plain form does.

A tensor named "a#b" is a piece of the plain form's "a", and takes its encoding.
"""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.models import interface
from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.block import Block
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder

MIRRORED_SCALE = "mirrored_unit_scale"

_MOST_STACKED_HEADS = 4


class HtpDecoderBuilder(DecoderBuilder):
    """The cache holds each head's keys as columns, [head size, context], under the shape that values have: that spares
    transposing them all at every step, and onnxruntime-genai wants one shape for both."""

    def __init__(self, config: DecoderConfig, tokens: int, context_length: int, name: str, chip: Hexagon) -> None:
        super().__init__(config, tokens, context_length, name, norms_have_scales=False)
        # The vector units take nearly as long over one row of scores as over four. So where a key head has only one,
        # several heads' keys stand as one matrix, and each query is zero beside the others' keys.
        most = _MOST_STACKED_HEADS if tokens == 1 and config.heads == config.kv_heads else 1
        self._stacked = max(count for count in range(1, most + 1) if config.kv_heads % count == 0)
        # Joining the new values to a cache that crowds the fast memory costs more than a second product does.
        cache_bytes = 2 * config.kv_heads * config.head_size * context_length
        self._mixes_apart = 2 * cache_bytes >= chip.vtcm_mb * 2**20
        self._window = tokens
        self._stacked_masks: dict[ir.Value, ir.Value] = {}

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
        """Attention with a branch for each key head, which the HTP's units can work on side by side. The cache is
        split before anything else is done to it, as the whole of a layer's would spill from the fast memory."""
        graph = self.graph
        at = f"layer{layer}"
        config = self.config
        count = config.kv_heads
        queries, keys = (self._heads_with_rope(block, layer, name, normed) for name in ("q", "k"))
        k, v = interface.cache_tensors(range(layer, layer + 1))

        keys = [graph.op("Identity", f"{k.new}#{index}", head) for index, head in enumerate(keys)]
        new_keys = self._join(k.new, keys, axis=1)
        past_keys = self.exchange_with_cache(k, new_keys)
        new_values = graph.op("Identity", v.new, block.heads(self, layer, "v", normed))
        past_values = self.exchange_with_cache(v, new_values)

        branches = zip(
            self._probabilities(block, layer, queries, past_keys, new_keys),
            self._split(f"{v.past}#", past_values, count, 1),
            self._split(f"{v.new}#", new_values, count, 1),
            strict=True,
        )
        mixed: list[ir.Value] = []
        for index, branch in enumerate(branches):
            rows = self._mix(layer, index, *branch)
            mixed += [rows] if self.tokens == 1 else self._split(f"{rows.name}.", rows, config.heads // count, 2)
        merged = self._join(f"{at}.mixed#all", mixed, axis=1 if self.tokens == 1 else 3)
        return self.project(layer, "o", self.reshape(f"{at}.merged", merged, 1, -1, config.heads * config.head_size))

    def _probabilities(
        self, block: SelfAttention, layer: int, queries: Sequence[ir.Value], past: ir.Value, new: ir.Value
    ) -> list[ir.Value]:
        """For each key head, what its queries make of the cached keys and the new: [1, 1, rows, context + tokens]."""
        graph = self.graph
        at = f"layer{layer}"
        cache = interface.CacheTensor("k", layer)
        size = self.config.head_size
        stacked = self._stacked
        count = self.config.kv_heads // stacked
        if self.tokens == 1:
            new = self.reshape(f"{cache.new}#columns", new, 1, count, stacked * size, 1)
        else:
            new = graph.op("Transpose", f"{cache.new}#columns", new, perm=[0, 1, 3, 2])
        past = self.reshape(f"{cache.past}#columns", past, 1, count, stacked * size, -1)

        probabilities: list[ir.Value] = []
        in_a_branch = len(queries) // count
        pieces = self._split(f"{cache.past}#", past, count, 1), self._split(f"{cache.new}#columns", new, count, 1)
        for index, columns in enumerate(zip(*pieces, strict=True)):
            rows = queries[index * in_a_branch : (index + 1) * in_a_branch]
            if stacked > 1:
                rows = [
                    graph.op(
                        "Pad",
                        f"{row.name}.padded",
                        row,
                        graph.ints(0, 0, 0, i * size, 0, 0, 0, (stacked - 1 - i) * size),
                    )
                    for i, row in enumerate(rows)
                ]
            keys = graph.op("Concat", f"{cache.past}#all{index}", *columns, axis=3)
            group = self._join(f"{at}.q.rope#group{index}", rows, axis=2)
            masked = block.masked_scores(self, layer, group, keys, self._stacked_mask(self.mask(layer)), f"#{index}")
            shares = graph.op("Softmax", f"{at}.attention#{index}", masked, axis=-1)
            probabilities += self._split(f"{shares.name}.", shares, stacked, 2)
        return probabilities

    def _stacked_mask(self, mask: ir.Value) -> ir.Value:
        if self._stacked > 1 and mask not in self._stacked_masks:
            self._stacked_masks[mask] = self._join(f"{mask.name}#stacked", [mask] * self._stacked, axis=2)
        return self._stacked_masks.get(mask, mask)

    def _mix(self, layer: int, head: int, probabilities: ir.Value, past: ir.Value, new: ir.Value) -> ir.Value:
        graph = self.graph
        name = f"layer{layer}.mixed#{head}"
        if not self._mixes_apart:
            return graph.op("MatMul", name, probabilities, graph.op("Concat", f"{past.name}#all", past, new, axis=2))
        names = [f"{probabilities.name}.past", f"{probabilities.name}.new"]
        shares = graph.multi_op("Split", names, probabilities, graph.ints(self._context_length, self._window), axis=3)
        of_past = graph.op("MatMul", f"{name}.past", shares[0], past)
        return graph.op("Add", name, of_past, graph.op("MatMul", f"{name}.new", shares[1], new))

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
            return list(self._split(f"{at}.rope#", self.apply_rope(layer, at, rows, count), count, 3))
        # A window's keys are the one case that is cheaper head by head.
        return [
            self.apply_rope(layer, at, head, 1, f"#{i}")
            for i, head in enumerate(self._split(f"{name}#", rows, count, 3))
        ]

    def _split(self, prefix: str, value: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
        names = [f"{prefix}{index}" for index in range(count)]
        return self.graph.multi_op("Split", names, value, axis=axis, num_outputs=count) if count > 1 else [value]

    def _join(self, name: str, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(values) == 1:
            return self.reshape(name, values[0], 0, 0, 0, 0)
        return self.graph.op("Concat", name, *values, axis=axis)
