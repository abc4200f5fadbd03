"""The decoder in the form that costs Qualcomm's HTP the fewest cycles. It computes what the plain form does.

A tensor named "a#b" is a piece of the plain form's "a", and takes its encoding.
"""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.builder import GraphBuilder
from inlay.models.blocks.attention import SelfAttention, head_count
from inlay.models.blocks.block import Block
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder

MIRRORED_SCALE = "mirrored_unit_scale"

_MOST_STACKED_HEADS = 4


class HtpDecoderBuilder(DecoderBuilder):
    """Attention and the stream's norms have forms of their own. Any other block is as it writes itself."""

    def __init__(self, config: DecoderConfig, tokens: int, context_length: int, name: str, chip: Hexagon) -> None:
        super().__init__(config, tokens, context_length, name, norms_have_scales=False)
        self._chip = chip
        self._stacked_masks: dict[tuple[ir.Value, int], ir.Value] = {}

    def block(self, block: Block, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        if isinstance(block, SelfAttention):
            return _Attention(block, builder, self._chip, self._stacked_masks).graph(normed)
        return super().block(block, builder, normed)

    def stream_norm(self, name: str, stream: ir.Value) -> ir.Value:
        """An RMS norm, as a LayerNorm of each row beside its own negative: the mean is then zero, and the two are the
        same. The HTP's LayerNorm is so much faster than its RMSNorm that it pays to double the input."""
        graph = self.graph
        negated = graph.op("Neg", f"{stream.name}#negated", stream)
        mirrored = graph.op("Concat", f"{stream.name}#mirrored", stream, negated, axis=2)
        scale = graph.weight(MIRRORED_SCALE, [2 * self.config.hidden_size])
        epsilon = self.config.norm_epsilon
        both = graph.op("LayerNormalization", f"{name}.input#", mirrored, scale, axis=-1, epsilon=epsilon)
        normed, _ = _split(graph, f"{name}.input#", both, 2, axis=2)
        return normed


class _Attention:
    """One layer's attention, with a branch for each key head, which the HTP's units can work on side by side. The cache
    is split before anything else is done to it, as the whole of a layer's would spill from the fast memory.

    The cache holds each head's keys as columns, [head size, context], under the shape that values have. That spares
    transposing them all at every step, and onnxruntime-genai wants one shape for both.
    """

    def __init__(
        self,
        block: SelfAttention,
        builder: BlockBuilder,
        chip: Hexagon,
        stacked_masks: dict[tuple[ir.Value, int], ir.Value],
    ) -> None:
        """All the layers of a graph share the `stacked_masks`."""
        assert isinstance(builder.tokens, int)
        settings = builder.settings
        self._block = block
        self._builder = builder
        self._graph = builder.graph
        self._settings = settings
        self._tokens = builder.tokens
        self._key_cache, self._value_cache = builder.states
        self._stacked_masks = stacked_masks
        # The vector units take nearly as long over one row of scores as over four. So where a key head has only one,
        # several heads' keys stand as one matrix, and each query is zero beside the others' keys.
        self._stacked = 1
        if builder.tokens == 1 and settings.group_size == 1:
            self._stacked = _MOST_STACKED_HEADS
            while settings.kv_heads % self._stacked:
                self._stacked -= 1
        # Joining the new values to a cache that crowds the fast memory costs more than a second product does.
        cache_bytes = 2 * settings.kv_heads * settings.head_size * builder.context_length
        self._mixes_apart = 2 * cache_bytes >= chip.vtcm_mb * 2**20

    def graph(self, normed: ir.Value) -> ir.Value:
        builder = self._builder
        graph = self._graph
        settings = self._settings
        queries = self._heads_with_rope("q", normed)
        keys = []
        for head, rows in enumerate(self._heads_with_rope("k", normed)):
            keys.append(graph.op("Identity", f"{self._key_cache.output}#{head}", rows))
        new_keys = builder.state_output(self._key_cache, _join(graph, self._key_cache.output, keys, axis=1))
        past_keys = builder.state_input(self._key_cache)
        new_values = builder.state_output(self._value_cache, self._block.heads(builder, "v", normed))
        past_values = builder.state_input(self._value_cache)

        probabilities = self._probabilities(queries, past_keys, new_keys)
        past_heads = _split(graph, f"{past_values.name}#", past_values, settings.kv_heads, axis=1)
        new_heads = _split(graph, f"{new_values.name}#", new_values, settings.kv_heads, axis=1)
        mixed: list[ir.Value] = []
        for head in range(settings.kv_heads):
            rows = self._mix(head, probabilities[head], past_heads[head], new_heads[head])
            if self._tokens == 1:
                mixed.append(rows)
            else:
                mixed += _split(graph, f"{rows.name}.", rows, settings.group_size, axis=2)
        head_axis = 1 if self._tokens == 1 else 3
        joined = _join(graph, settings.tensor("mixed#all"), mixed, head_axis)
        merged = builder.reshape("merged", joined, 1, -1, settings.heads * settings.head_size)
        return builder.project("o", merged)

    def _heads_with_rope(self, projection: str, normed: ir.Value) -> Sequence[ir.Value]:
        """The query or key heads, each [1, 1, tokens, head size]."""
        builder = self._builder
        settings = self._settings
        count = head_count(settings, projection)
        name = f"{projection}.tokens"
        rows = builder.project(projection, normed)
        if self._block.qk_norm:
            # A reshape must follow: at some shapes the HTP miscomputes a norm that feeds a broadcast Mul.
            heads = builder.reshape(name, rows, 1, -1, count, settings.head_size)
            rows = builder.norm(projection, heads, settings.head_size)
            name = f"{projection}.normed"
        rows = builder.reshape(f"{name}#rows", rows, 1, 1, -1, count * settings.head_size)
        if projection == "q" or self._tokens == 1:
            rotated = builder.apply_rope(projection, rows, count)
            return _split(self._graph, settings.tensor(f"{projection}.rope#"), rotated, count, axis=3)

        # A window's keys are the one case that is cheaper head by head.
        rotated_heads = []
        for number, head in enumerate(_split(self._graph, settings.tensor(f"{name}#"), rows, count, axis=3)):
            rotated_heads.append(builder.apply_rope(projection, head, 1, f"#{number}"))
        return rotated_heads

    def _probabilities(self, queries: Sequence[ir.Value], past: ir.Value, new: ir.Value) -> list[ir.Value]:
        """For each key head, what its queries make of the cached keys and the new: [1, 1, rows, context + tokens]."""
        graph = self._graph
        cache = self._key_cache
        branches = self._settings.kv_heads // self._stacked
        channels = self._stacked * self._settings.head_size
        if self._tokens == 1:
            new = graph.op("Reshape", f"{cache.output}#columns", new, graph.ints(1, branches, channels, 1))
        else:
            new = graph.op("Transpose", f"{cache.output}#columns", new, perm=[0, 1, 3, 2])
        past = graph.op("Reshape", f"{cache.input}#columns", past, graph.ints(1, branches, channels, -1))
        past_pieces = _split(graph, f"{cache.input}#", past, branches, axis=1)
        new_pieces = _split(graph, f"{cache.output}#columns", new, branches, axis=1)

        probabilities: list[ir.Value] = []
        queries_in_a_branch = len(queries) // branches
        for branch in range(branches):
            rows = queries[branch * queries_in_a_branch : (branch + 1) * queries_in_a_branch]
            if self._stacked > 1:
                rows = self._beside_their_own_keys(rows)
            keys = graph.op("Concat", f"{cache.input}#all{branch}", past_pieces[branch], new_pieces[branch], axis=3)
            group = _join(graph, self._settings.tensor(f"q.rope#group{branch}"), rows, axis=2)
            masked = self._block.masked_scores(self._builder, group, keys, self._mask(), f"#{branch}")
            softmax = self._builder.op("Softmax", f"attention#{branch}", masked, axis=-1)
            probabilities += _split(graph, f"{softmax.name}.", softmax, self._stacked, axis=2)
        return probabilities

    def _beside_their_own_keys(self, queries: Sequence[ir.Value]) -> list[ir.Value]:
        """Pad each of the stacked heads' queries with zeros, where the other heads' keys lie."""
        size = self._settings.head_size
        padded = []
        for place, query in enumerate(queries):
            before = place * size
            after = (self._stacked - 1 - place) * size
            pads = self._graph.ints(0, 0, 0, before, 0, 0, 0, after)
            padded.append(self._graph.op("Pad", f"{query.name}.padded", query, pads))
        return padded

    def _mask(self) -> ir.Value:
        """The layer's mask, with a row for each stacked head."""
        mask = self._builder.mask
        assert mask is not None
        if self._stacked == 1:
            return mask
        if (mask, self._stacked) not in self._stacked_masks:
            name = f"{mask.name}#stacked"
            if any(shared is mask for shared, _ in self._stacked_masks):
                name += str(self._stacked)
            self._stacked_masks[mask, self._stacked] = _join(self._graph, name, [mask] * self._stacked, axis=2)
        return self._stacked_masks[mask, self._stacked]

    def _mix(self, head: int, probabilities: ir.Value, past: ir.Value, new: ir.Value) -> ir.Value:
        builder = self._builder
        graph = self._graph
        name = f"mixed#{head}"
        if not self._mixes_apart:
            values = graph.op("Concat", f"{past.name}#all", past, new, axis=2)
            return builder.op("MatMul", name, probabilities, values)
        names = [f"{probabilities.name}.past", f"{probabilities.name}.new"]
        sizes = graph.ints(builder.context_length, self._tokens)
        of_past, of_new = graph.multi_op("Split", names, probabilities, sizes, axis=3)
        from_past = builder.op("MatMul", f"{name}.past", of_past, past)
        from_new = builder.op("MatMul", f"{name}.new", of_new, new)
        return builder.op("Add", name, from_past, from_new)


def _split(graph: GraphBuilder, prefix: str, value: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
    if count == 1:
        return [value]
    names = [f"{prefix}{number}" for number in range(count)]
    return graph.multi_op("Split", names, value, axis=axis, num_outputs=count)


def _join(graph: GraphBuilder, name: str, values: Sequence[ir.Value], axis: int) -> ir.Value:
    if len(values) == 1:
        return graph.op("Reshape", name, values[0], graph.ints(0, 0, 0, 0))
    return graph.op("Concat", name, *values, axis=axis)
