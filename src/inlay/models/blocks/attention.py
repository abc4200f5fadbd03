"""Causal self-attention with grouped queries, RoPE and a KV cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.models.blocks import cache_conditioning
from inlay.models.blocks.arithmetic import RmsNorm, softmax
from inlay.models.blocks.block import Backward, Block, LentCache, Norm, ScoreNames, SideInputs, Traced
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.blocks.storage import StateStorage
from inlay.models.interface import CacheTensor
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec

# From the gradients at the keys and at the values, this gives the tensors that they were made of.
CacheBackward = Callable[[Floats, Floats], dict[str, Traced]]


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Block):
    """Attention with no scale of its own: that is folded into the queries' weights or the RoPE tables."""

    name = "attention"
    readers: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    writer = "o"
    scores = ScoreNames("scores", "masked")

    norm_module: str = "input_layernorm"
    # A checkpoint may hold the readers as one matrix, in this module.
    fused_module: str | None = None
    writer_module: str = "self_attn.o_proj"
    qk_norm: bool = False
    # This is the module of a head's norm, for "q" or "k".
    head_norm_module: str = "self_attn.{}_norm"

    @property
    def normed_heads(self) -> tuple[str, ...]:
        """The readers that are followed by a norm of each head."""
        return ("q", "k") if self.qk_norm else ()

    def modules(self) -> dict[str, tuple[str, ...]]:
        modules: dict[str, tuple[str, ...]] = {}
        if self.fused_module:
            modules[self.fused_module] = self.readers
        else:
            for name in self._own("q", "k", "v"):
                modules[f"self_attn.{name}_proj"] = (name,)
        modules[self.writer_module] = ("o",)
        return modules

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        shapes = {}
        for name in self._own("q", "k", "v"):
            shapes[name] = (head_count(settings, name) * settings.head_size, settings.hidden_size)
        shapes["o"] = (settings.hidden_size, settings.heads * settings.head_size)
        return shapes

    def norms(self, settings: LayerSettings) -> dict[str, Norm]:
        norms = super().norms(settings)
        if self.qk_norm:
            for name in self._own("q", "k"):
                norms[self.head_norm_module.format(name)] = Norm(name, settings.head_size)
        return norms

    def _own(self, *projections: str) -> list[str]:
        return [name for name in projections if name in self.readers]

    def states(self, settings: LayerSettings, storage: StateStorage) -> tuple[StateSpec, ...]:
        return storage.key_value_cache(settings.index, settings.kv_heads, settings.head_size, settings.window)

    def fold(self, layer: Layer, settings: LayerSettings) -> None:
        if settings.score_cap:
            layer.gains["scores"] = np.array([settings.score_cap], np.float32)

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        settings = builder.settings
        assert builder.mask is not None
        key_cache, value_cache = builder.states
        queries = builder.apply_rope("q", self.heads(builder, "q", normed))
        if settings.cache_of is None:
            new_keys = builder.state_output(key_cache, builder.apply_rope("k", self.heads(builder, "k", normed)))
            new_values = builder.state_output(value_cache, self.heads(builder, "v", normed))
        else:
            new_keys = builder.lent_rows(key_cache)
            new_values = builder.lent_rows(value_cache)
        keys = builder.op("Concat", "k.all", builder.state_input(key_cache), new_keys, axis=2)
        values = builder.op("Concat", "v.all", builder.state_input(value_cache), new_values, axis=2)

        # The query heads that share a key head become rows of one matrix, so keys and values are never repeated.
        queries = builder.reshape("q.grouped", queries, 1, settings.kv_heads, -1, settings.head_size)
        keys = builder.op("Transpose", "k.columns", keys, perm=[0, 1, 3, 2])
        scores = self.unmasked_scores(builder, queries, keys)
        masked = builder.op("Add", "masked", scores, builder.mask)
        probabilities = builder.op("Softmax", "attention", masked, axis=-1)
        mixed = builder.op("MatMul", "mixed", probabilities, values)
        if builder.tokens != 1:
            mixed = builder.reshape("mixed.heads", mixed, 1, settings.heads, -1, settings.head_size)
            mixed = builder.op("Transpose", "mixed.tokens", mixed, perm=[0, 2, 1, 3])
        merged = builder.reshape("merged", mixed, 1, -1, settings.heads * settings.head_size)
        return self.written(builder, normed, merged)

    def written(self, builder: BlockBuilder, normed: ir.Value, merged: ir.Value) -> ir.Value:
        """Add the nodes from the heads' mixes, side by side, to the writer's result."""
        return builder.project("o", merged)

    def unmasked_scores(self, builder: BlockBuilder, queries: ir.Value, keys: ir.Value, suffix: str = "") -> ir.Value:
        if not builder.settings.score_cap:
            return builder.op("MatMul", f"scores{suffix}", queries, keys)
        product = builder.op("MatMul", f"uncapped{suffix}", queries, keys)
        bounded = builder.op("Tanh", f"bounded{suffix}", product)
        cap = builder.graph.weight(builder.settings.tensor("scores.gain"), [1])
        return builder.op("Mul", f"scores{suffix}", bounded, cap)

    def heads(self, builder: BlockBuilder, projection: str, normed: ir.Value) -> ir.Value:
        """Add the nodes of one of the readers, whose result is [1, heads, tokens, head size]."""
        size = builder.settings.head_size
        count = head_count(builder.settings, projection)
        rows = builder.project(projection, normed)
        heads = builder.reshape(f"{projection}.tokens", rows, 1, -1, count, size)
        if projection in self.normed_heads:
            heads = builder.norm(projection, heads, size)
        if builder.tokens == 1:
            return builder.reshape(f"{projection}.heads", heads, 1, count, 1, size)
        return builder.op("Transpose", f"{projection}.heads", heads, perm=[0, 2, 1, 3])

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        queries, through_queries = _traced_heads(layer, settings, "q", normed, side.rope)
        keys, values, through_cache = self.traced_cache(layer, settings, normed, side)
        scores = queries @ keys.swapaxes(-1, -2)
        cap = settings.score_cap
        if cap:
            scores = cap * np.tanh(scores)
        probabilities = softmax(scores + side.mask)
        mixed = _merge_heads(probabilities @ values)

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_mixed = _split_heads(gradient, settings)
            at_values = (probabilities.swapaxes(-1, -2) @ at_mixed).sum(axis=1, keepdims=True)
            at_probabilities = at_mixed @ values.swapaxes(-1, -2)
            at_scores = at_probabilities - np.einsum("...k,...k->...", at_probabilities, probabilities)[..., None]
            at_scores *= probabilities
            at_product = at_scores
            if cap:
                at_product = at_scores * (cap - scores * scores / cap)
            at_queries = at_product @ keys
            at_keys = (at_product.swapaxes(-1, -2) @ queries).sum(axis=1, keepdims=True)

            tensors = through_cache(at_keys, at_values)
            tensors["q"] = through_queries(at_queries)
            tensors["q.rope"] = Traced(queries, at_queries)
            tensors["scores"] = Traced(scores, at_scores)
            tensors["attention"] = Traced(probabilities, at_probabilities)
            tensors["mixed"] = Traced(mixed, gradient)
            return tensors

        return mixed, backward

    def traced_cache(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Floats, CacheBackward]:
        """A sequence's keys and values in NumPy, with their backward pass."""
        keys, through_keys = _traced_heads(layer, settings, "k", normed, side.rope)
        values, through_values = _traced_heads(layer, settings, "v", normed, None)
        lent = LentCache(keys, values, np.zeros_like(keys), np.zeros_like(values))
        if settings.lends_cache:
            # A pass that is run again, for its backward pass, keeps the borrowers' gradients.
            lent = side.lent_caches.setdefault(settings.index, lent)

        def backward(at_keys: Floats, at_values: Floats) -> dict[str, Traced]:
            at_keys = at_keys + lent.at_keys
            at_values = at_values + lent.at_values
            return {
                "k": through_keys(at_keys),
                "v": through_values(at_values),
                "k.all": Traced(keys, at_keys),
                "v.all": Traced(values, at_values),
            }

        return keys, values, backward

    def fold_query_scale(self, layer: Layer, settings: LayerSettings) -> None:
        layer.scale_outputs("q", np.full((settings.heads, settings.head_size), settings.query_scale, np.float32))

    def equalize(self, layer: Layer, settings: LayerSettings) -> None:
        cache_conditioning.rotate_values(layer, settings.head_size)

    def state_peaks(self, layer: Layer, settings: LayerSettings, stream: Floats) -> Floats:
        return cache_conditioning.cache_peaks(layer, settings, stream)

    def balance_states(self, layer: Layer, settings: LayerSettings, peaks: Floats) -> None:
        cache_conditioning.balance_cache(layer, settings, peaks)

    def encodings(self, settings: LayerSettings, ranges: Mapping[str, Range], rope_gain: float) -> dict[str, Encoding]:
        keys = CacheTensor("k", settings.cache_layer)
        values = CacheTensor("v", settings.cache_layer)
        # Every channel was balanced to peak at 1, and some RoPE scalings then enlarge the keys. An NPU may multiply
        # by a uint8 activation accurately only if its zero point is 128, as Qualcomm's does.
        of_keys = Encoding.centred_uint8(rope_gain)
        of_values = Encoding.centred_uint8(1.0)
        # A mix of values, or any part of one, lies within the values' own range, but for the probabilities' rounding.
        of_mixes = Encoding.centred_uint16(1.1)
        return {
            keys.past: of_keys,
            keys.new: of_keys,
            values.past: of_values,
            values.new: of_values,
            settings.tensor("mixed"): of_mixes,
        }


def head_count(settings: LayerSettings, projection: str) -> int:
    """How many heads one of attention's readers gives."""
    if projection == "q":
        return settings.heads
    return settings.kv_heads


def _traced_heads(
    layer: Layer, settings: LayerSettings, projection: str, normed: Floats, rope: tuple[Floats, Floats] | None
) -> tuple[Floats, Callable[[Floats], Traced]]:
    """A reader's heads after any norm and RoPE, and the way back from their gradient to the reader's result."""
    projected = layer.project(projection, normed)
    heads = _split_heads(projected, settings)
    norm = None
    if projection in layer.norms:
        norm = RmsNorm(heads, layer.norms[projection], settings.norm_epsilon)
        heads = norm.output
    if rope:
        cos, sin = rope
        heads = heads * cos + _swap_halves(heads, settings) * sin

    def backward(gradient: Floats) -> Traced:
        if rope:
            gradient = gradient * cos + _swap_halves(gradient * sin, settings)
        if norm:
            gradient = norm.backward(gradient)
        return Traced(projected, _merge_heads(gradient))

    return heads, backward


def _split_heads(rows: Floats, settings: LayerSettings) -> Floats:
    """From [tokens, channels] to [KV heads, heads to each, tokens, head size]."""
    heads = rows.reshape(len(rows), settings.kv_heads, -1, settings.head_size)
    return np.ascontiguousarray(heads.transpose(1, 2, 0, 3))


def _merge_heads(heads: Floats) -> Floats:
    tokens = heads.shape[2]
    return heads.transpose(2, 0, 1, 3).reshape(tokens, -1)


def _swap_halves(heads: Floats, settings: LayerSettings) -> Floats:
    size = settings.rotated_size
    first, second, still = np.split(heads, [size // 2, size], axis=-1)
    return np.concatenate([second, first, still], axis=-1)
