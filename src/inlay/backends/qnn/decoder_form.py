"""The decoder in the form that costs Qualcomm's HTP the fewest cycles. It computes what the plain form does.

A tensor named "a#b" is a piece of the plain form's "a", and takes its encoding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.builder import GraphBuilder
from inlay.models.blocks.attention import SelfAttention, head_count
from inlay.models.blocks.block import Block
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder
from inlay.models.states import cached_rows

MIRRORED_SCALE = "mirrored_unit_scale"

_MOST_STACKED_HEADS = 4
# As a piece of a mask, this is rounded to the mask's own depth.
_FAR_BELOW = np.float32(-1e9)


class HtpDecoderBuilder(DecoderBuilder):
    """Attention and the stream's norms have forms of their own. Any other block is as it writes itself."""

    repeats_masks = False

    def __init__(self, config: DecoderConfig, tokens: int, context_length: int, name: str, chip: Hexagon) -> None:
        super().__init__(config, tokens, context_length, name, norms_have_scales=False)
        self._chip = chip

    def block(self, block: Block, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        if isinstance(block, SelfAttention):
            if builder.tokens == 1:
                return _TokenAttention(block, builder, self._chip).graph(normed)
            return _WindowAttention(block, builder).graph(normed)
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


class _Attention(ABC):
    """One layer's attention, in branches that the HTP's units can work on side by side. The cache is split by head
    before anything else is done to it, as the whole of a layer's would spill from the fast memory.

    The cache holds each head's keys as columns, [head size, context], under the shape that values have. That spares
    transposing them all at every step, and onnxruntime-genai wants one shape for both.
    """

    def __init__(self, block: SelfAttention, builder: BlockBuilder) -> None:
        assert builder.mask is not None
        self._block = block
        self._builder = builder
        self._graph = builder.graph
        self._settings = builder.settings
        self._key_cache, self._value_cache = builder.states
        self._mask = builder.mask

    def graph(self, normed: ir.Value) -> ir.Value:
        builder = self._builder
        graph = self._graph
        settings = self._settings
        queries = self._heads_with_rope("q", normed)
        new_keys, new_values = self._new_rows(normed)
        past_keys = builder.state_input(self._key_cache)
        past_values = builder.state_input(self._value_cache)

        probabilities = self._probabilities(queries, past_keys, new_keys)
        past_heads = _split(graph, f"{past_values.name}#", past_values, settings.kv_heads, axis=1)
        new_heads = _split(graph, f"{new_values.name}#", new_values, settings.kv_heads, axis=1)
        mixed = self._mixed(probabilities, past_heads, new_heads)
        merged = builder.reshape("merged", mixed, 1, -1, settings.heads * settings.head_size)
        return self._block.written(builder, normed, merged)

    def _new_rows(self, normed: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The step's keys and values, in the cache's encoding."""
        builder = self._builder
        key_cache, value_cache = builder.states
        if self._settings.cache_of is not None:
            return builder.lent_rows(key_cache), builder.lent_rows(value_cache)
        keys = []
        for head, rows in enumerate(self._heads_with_rope("k", normed)):
            keys.append(self._graph.op("Identity", f"{key_cache.output}#{head}", rows))
        new_keys = builder.state_output(key_cache, _join(self._graph, key_cache.output, keys, axis=1))
        return new_keys, builder.state_output(value_cache, self._block.heads(builder, "v", normed))

    @abstractmethod
    def _probabilities(self, queries: Sequence[ir.Value], past: ir.Value, new: ir.Value) -> list[ir.Value]:
        """What the queries make of the cached keys and the new, in pieces of [1, 1, rows, all keys]."""

    @abstractmethod
    def _mixed(self, probabilities: Sequence[ir.Value], past: Sequence[ir.Value], new: Sequence[ir.Value]) -> ir.Value:
        """The heads' mixes of their cached and new values, in the order in which the output projection reads them."""

    def _heads_with_rope(self, projection: str, normed: ir.Value) -> Sequence[ir.Value]:
        """The query or key heads, each [1, 1, tokens, head size]."""
        builder = self._builder
        settings = self._settings
        count = head_count(settings, projection)
        name = f"{projection}.tokens"
        rows = builder.project(projection, normed)
        if projection in self._block.normed_heads:
            # A reshape must follow: at some shapes the HTP miscomputes a norm that feeds a broadcast Mul.
            heads = builder.reshape(name, rows, 1, -1, count, settings.head_size)
            rows = builder.norm(projection, heads, settings.head_size)
            name = f"{projection}.normed"
        rows = builder.reshape(f"{name}#rows", rows, 1, 1, -1, count * settings.head_size)
        rotated = builder.apply_rope(projection, rows, count)
        return _split(self._graph, settings.tensor(f"{projection}.rope#"), rotated, count, axis=3)

    def _all_keys(self, past: ir.Value, new_columns: ir.Value, branches: int) -> list[ir.Value]:
        """For each branch, its cached keys and then its new ones, as columns."""
        graph = self._graph
        cache = self._key_cache
        channels = self._settings.kv_heads // branches * self._settings.head_size
        past = graph.op("Reshape", f"{cache.input}#columns", past, graph.ints(1, branches, channels, -1))
        past_pieces = _split(graph, f"{cache.input}#", past, branches, axis=1)
        new_pieces = _split(graph, f"{cache.output}#columns", new_columns, branches, axis=1)
        keys = []
        for branch in range(branches):
            name = f"{cache.input}#all{branch}"
            keys.append(graph.op("Concat", name, past_pieces[branch], new_pieces[branch], axis=3))
        return keys

    def _masked_softmax(self, scores: ir.Value, mask: ir.Value, branch: int) -> ir.Value:
        """The compiler makes one kernel of exactly these nodes, which takes a third of the cycles of Add and Softmax.

        The floor saturates, so where the nodes run one by one, no hidden position has any effect on the result.
        """
        builder = self._builder
        graph = self._graph
        least = builder.op("ReduceMin", f"scores#least{branch}", scores, graph.ints(-1), keepdims=1)
        depth = graph.constant(f"{self._mask.name}#closed", _FAR_BELOW)
        floor = builder.op("Add", f"masked#floor{branch}", least, depth)
        is_open = graph.op("Equal", f"is_open.{mask.name}", mask, graph.constant(f"{mask.name}#open", np.float32(0)))
        masked = builder.op("Where", f"masked#{branch}", is_open, scores, floor)
        return builder.op("Softmax", f"attention#{branch}", masked, axis=-1)

    def _all_values(self, past: ir.Value, new: ir.Value) -> ir.Value:
        return self._graph.op("Concat", f"{past.name}#all", past, new, axis=2)


class _WindowAttention(_Attention):
    """The form for several tokens. It has a branch for each query head, so all branches share one mask."""

    def _probabilities(self, queries: Sequence[ir.Value], past: ir.Value, new: ir.Value) -> list[ir.Value]:
        new = self._graph.op("Transpose", f"{self._key_cache.output}#columns", new, perm=[0, 1, 3, 2])
        keys = self._all_keys(past, new, self._settings.kv_heads)
        probabilities = []
        for head, rows in enumerate(queries):
            its_keys = keys[head // self._settings.group_size]
            scores = self._block.unmasked_scores(self._builder, rows, its_keys, f"#{head}")
            probabilities.append(self._masked_softmax(scores, self._mask, head))
        return probabilities

    def _mixed(self, probabilities: Sequence[ir.Value], past: Sequence[ir.Value], new: Sequence[ir.Value]) -> ir.Value:
        values = [self._all_values(*pair) for pair in zip(past, new, strict=True)]
        mixed = []
        for head, rows in enumerate(probabilities):
            its_values = values[head // self._settings.group_size]
            mixed.append(self._builder.op("MatMul", f"mixed#{head}", rows, its_values))
        return _join(self._graph, self._settings.tensor("mixed#all"), mixed, axis=3)


class _TokenAttention(_Attention):
    """The form for one token. The query heads that share a key head are the rows of one branch."""

    def __init__(self, block: SelfAttention, builder: BlockBuilder, chip: Hexagon) -> None:
        super().__init__(block, builder)
        settings = builder.settings
        # The vector units take nearly as long over one row of scores as over four. So where a key head has only one,
        # several heads' keys stand as one matrix, and each query is zero beside the others' keys.
        self._stacked = 1
        if settings.group_size == 1:
            self._stacked = _MOST_STACKED_HEADS
            while settings.kv_heads % self._stacked:
                self._stacked -= 1
        # Joining the new values to a cache that crowds the fast memory costs more than a second product does.
        self._cached_rows = cached_rows(settings.window, builder.context_length)
        cache_bytes = 2 * settings.kv_heads * settings.head_size * self._cached_rows
        self._mixes_apart = 2 * cache_bytes >= chip.vtcm_mb * 2**20

    def _probabilities(self, queries: Sequence[ir.Value], past: ir.Value, new: ir.Value) -> list[ir.Value]:
        builder = self._builder
        graph = self._graph
        branches = self._settings.kv_heads // self._stacked
        channels = self._stacked * self._settings.head_size
        new = graph.op("Reshape", f"{self._key_cache.output}#columns", new, graph.ints(1, branches, channels, 1))
        queries_in_a_branch = len(queries) // branches
        mask = self._mask
        if queries_in_a_branch > 1:
            mask = _join(graph, f"{mask.name}#rows{queries_in_a_branch}", [mask] * queries_in_a_branch, axis=2)

        probabilities: list[ir.Value] = []
        for branch, keys in enumerate(self._all_keys(past, new, branches)):
            rows = queries[branch * queries_in_a_branch : (branch + 1) * queries_in_a_branch]
            if self._stacked > 1:
                rows = self._beside_their_own_keys(rows)
            group = _join(graph, self._settings.tensor(f"q.rope#group{branch}"), rows, axis=2)
            scores = self._block.unmasked_scores(builder, group, keys, f"#{branch}")
            softmax = self._masked_softmax(scores, mask, branch)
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

    def _mixed(self, probabilities: Sequence[ir.Value], past: Sequence[ir.Value], new: Sequence[ir.Value]) -> ir.Value:
        mixed = []
        for head, rows in enumerate(probabilities):
            mixed.append(self._mix(f"mixed#{head}", rows, past[head], new[head]))
        return _join(self._graph, self._settings.tensor("mixed#all"), mixed, axis=1)

    def _mix(self, name: str, probabilities: ir.Value, past: ir.Value, new: ir.Value) -> ir.Value:
        builder = self._builder
        graph = self._graph
        if not self._mixes_apart:
            return builder.op("MatMul", name, probabilities, self._all_values(past, new))
        names = [f"{probabilities.name}.past", f"{probabilities.name}.new"]
        sizes = graph.ints(self._cached_rows, 1)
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
