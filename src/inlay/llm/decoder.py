"""The float graph of a run of decoder layers. Prefill, decode and calibration differ only in their sizes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import GraphBuilder, Shape
from inlay.llm import interface
from inlay.llm.config import DecoderConfig
from inlay.llm.interface import CacheTensor
from inlay.llm.weights import Layer

UNIT_SCALE = "unit_scale"
HEAD_WEIGHT = "head.weight"
HEAD_NORM = "head.norm"


@dataclass(frozen=True)
class DecoderForm:
    """The graph has no attention scale: it expects one folded into the queries' weights or the rotary tables."""

    config: DecoderConfig
    norms_have_scales: bool  # False once they are folded into the matrices that follow
    head_cuts: tuple[int, ...] = ()  # the token ids at which the head is cut into matrices of their own


@dataclass(frozen=True)
class Part:
    """What one graph computes: some layers, and the output head if it is the last."""

    layers: range
    has_head: bool


def split_into_parts(config: DecoderConfig, most_weights: int) -> list[Part]:
    """The fewest parts of at most `most_weights` weights each. A layer or a head that is larger stands alone."""
    in_layer, in_head = config.weights_in_a_layer, config.vocab_size * config.hidden_size
    beside_head = min(max(most_weights - in_head, 0) // in_layer, config.layers)
    earlier = config.layers - beside_head
    count = -(-earlier // max(most_weights // in_layer, 1))
    parts = [Part(range(earlier * i // count, earlier * (i + 1) // count), has_head=False) for i in range(count)]
    return [*parts, Part(range(earlier, config.layers), has_head=True)]


def matrix_name(layer: int, projection: str) -> str:
    return f"layer{layer}.{projection}.weight"


def graph_weights(layer: Layer, index: int) -> dict[str, Floats]:
    """A layer's weights, as the graph names and reads them."""
    return {
        **{matrix_name(index, name): matrix.T for name, matrix in layer.matrices.items()},
        **{f"layer{index}.{name}.bias": bias for name, bias in layer.biases.items()},
        **{f"layer{index}.{name}.norm": scale for name, scale in layer.norms.items()},
    }


def layer_of(weights: Mapping[str, Floats], index: int) -> Layer:
    """The reverse of `graph_weights`."""
    layer = Layer({}, {}, {})
    for key, weight in weights.items():
        name, kind = key.removeprefix(f"layer{index}.").split(".")
        {"weight": layer.matrices, "bias": layer.biases, "norm": layer.norms}[kind][name] = weight.T
    return layer


def head_piece(index: int) -> str:
    return f"{HEAD_WEIGHT}#{index}"


def shared_weights(form: DecoderForm) -> dict[str, Floats]:
    return {} if form.norms_have_scales else {UNIT_SCALE: np.ones(form.config.hidden_size, np.float32)}


def stream_tensors(layer: int) -> tuple[str, str]:
    """The residual stream after the layer's attention, and after its MLP."""
    return f"layer{layer}.attended", interface.stream(layer + 1)


def score_tensors(layer: int) -> tuple[str, str]:
    """The attention scores before and after the mask is added."""
    return f"layer{layer}.scores", f"layer{layer}.masked"


class Decoder:
    """A graph that takes `tokens` tokens (any number, for None) and a whole cache, and gives the cache's new rows."""

    def __init__(self, form: DecoderForm, tokens: int | None, context_length: int, name: str) -> None:
        self.form = form
        self.config = config = form.config
        self.graph = GraphBuilder(name)
        self.tokens = tokens or "tokens"
        self.cache_shape = [1, config.kv_heads, context_length, config.head_size]
        group = config.heads // config.kv_heads
        self.mask_shape: Shape = [1, 1, "queries", "keys"]
        if tokens:
            self.mask_shape = [1, 1, group * tokens, context_length + tokens]

    def build(self, part: Part, *, last_only: bool = False) -> ir.Model:
        """With `last_only` the head reads one position, and the stream goes out too, for scoring the others."""
        graph, config = self.graph, self.config
        stream_shape = [1, self.tokens, config.hidden_size]
        stream = graph.input(interface.stream(part.layers.start), stream_shape)
        if part.layers:
            shape = [1, 1, self.tokens, config.head_size]
            self._rotary = {1: [graph.input(name, shape) for name in (interface.COS, interface.SIN)]}
            self.mask = graph.input(interface.MASK, self.mask_shape)
        for layer in part.layers:
            attended, following = stream_tensors(layer)
            stream = graph.op("Add", attended, stream, self.attention(layer, stream))
            stream = graph.op("Add", following, stream, self.mlp(layer, stream))
        if part.layers and (last_only or not part.has_head):
            graph.output(stream, stream_shape)
        if part.has_head:
            if last_only:
                last = graph.input(interface.LAST, [1], ir.DataType.INT32)
                stream = graph.op("Gather", f"{stream.name}#last", stream, last, axis=1)
            graph.output(self.head(stream), [1, 1 if last_only else self.tokens, config.vocab_size])
        return graph.model()

    def head(self, stream: ir.Value) -> ir.Value:
        graph, config, normed = self.graph, self.config, self.stream_norm("head", stream)
        if not self.form.head_cuts:
            weight = graph.weight(HEAD_WEIGHT, [config.hidden_size, config.vocab_size])
            return graph.op("MatMul", interface.LOGITS, normed, weight)
        pieces = []
        for index, (start, end) in enumerate(itertools.pairwise((0, *self.form.head_cuts, config.vocab_size))):
            weight = graph.weight(head_piece(index), [config.hidden_size, end - start])
            pieces.append(graph.op("MatMul", f"{interface.LOGITS}#{index}", normed, weight))
        return graph.op("Concat", interface.LOGITS, *pieces, axis=2)

    def attention(self, layer: int, stream: ir.Value) -> ir.Value:
        graph, config, at = self.graph, self.config, f"layer{layer}"
        normed = self.stream_norm(f"{at}.attention", stream)
        queries = self.turn(f"{at}.q", self.project_heads(layer, "q", normed, config.heads))
        keys = self.turn(f"{at}.k", self.project_heads(layer, "k", normed, config.kv_heads))
        values = self.project_heads(layer, "v", normed, config.kv_heads)
        keys, values = self.cached(CacheTensor("k", layer), keys), self.cached(CacheTensor("v", layer), values)
        # The query heads that share a key head become rows of one matrix, so keys and values are never repeated.
        queries = self.reshape(f"{at}.q.grouped", queries, 1, config.kv_heads, -1, config.head_size)
        keys = graph.op("Transpose", f"{at}.k.columns", keys, perm=[0, 1, 3, 2])
        scores_name, masked_name = score_tensors(layer)
        masked = graph.op("Add", masked_name, graph.op("MatMul", scores_name, queries, keys), self.mask)
        mixed = graph.op("MatMul", f"{at}.mixed", graph.op("Softmax", f"{at}.attention", masked, axis=-1), values)
        if self.tokens != 1:
            mixed = self.reshape(f"{at}.mixed.heads", mixed, 1, config.heads, -1, config.head_size)
            mixed = graph.op("Transpose", f"{at}.mixed.tokens", mixed, perm=[0, 2, 1, 3])
        return self.project(layer, "o", self.reshape(f"{at}.merged", mixed, 1, -1, config.heads * config.head_size))

    def mlp(self, layer: int, stream: ir.Value) -> ir.Value:
        graph, at = self.graph, f"layer{layer}"
        normed = self.stream_norm(f"{at}.mlp", stream)
        gate = self.project(layer, "gate", normed)
        silu = graph.op("Mul", f"{at}.silu", gate, graph.op("Sigmoid", f"{at}.sigmoid", gate))
        return self.project(layer, "down", graph.op("Mul", f"{at}.gated", silu, self.project(layer, "up", normed)))

    def cached(self, cache: CacheTensor, rows: ir.Value) -> ir.Value:
        """Join the new rows to the cache. The Identity is where they take the cache's encoding."""
        new, past = self.cache_edges(cache, self.graph.op("Identity", cache.new, rows))
        return self.graph.op("Concat", f"layer{cache.layer}.{cache.kind}.all", past, new, axis=2)

    def cache_edges(self, cache: CacheTensor, new: ir.Value) -> tuple[ir.Value, ir.Value]:
        self.graph.output(new, [1, self.config.kv_heads, self.tokens, self.config.head_size])
        return new, self.graph.input(cache.past, self.cache_shape)

    def project(self, layer: int, projection: str, state: ir.Value) -> ir.Value:
        graph, at = self.graph, f"layer{layer}.{projection}"
        outputs, inputs = self.config.projection_shapes()[projection]
        product = graph.op("MatMul", at, state, graph.weight(matrix_name(layer, projection), [inputs, outputs]))
        if projection not in self.config.biased:
            return product
        return graph.op("Add", f"{at}.biased", product, graph.weight(f"{at}.bias", [outputs]))

    def project_heads(self, layer: int, projection: str, state: ir.Value, count: int) -> ir.Value:
        """[1, heads, tokens, head size]"""
        graph, size, at = self.graph, self.config.head_size, f"layer{layer}.{projection}"
        heads = self.reshape(f"{at}.tokens", self.project(layer, projection, state), 1, -1, count, size)
        if self.config.family.qk_norm and projection != "v":
            # Before the transpose: at some shapes the HTP miscomputes a norm that feeds a broadcast Mul.
            heads = self.norm(f"{at}.normed", heads, graph.weight(f"{at}.norm", [size]))
        if self.tokens == 1:
            return self.reshape(f"{at}.heads", heads, 1, count, 1, size)
        return graph.op("Transpose", f"{at}.heads", heads, perm=[0, 2, 1, 3])

    def turn(self, at: str, heads: ir.Value, count: int = 1, suffix: str = "") -> ir.Value:
        """The rotary embedding, of `count` heads side by side in the last axis.

        Two full-width products cost the HTP fewer cycles than four of half the width.
        """
        graph, rotated = self.graph, self.config.rope.rotated_size
        sizes = [size for size in (rotated // 2, rotated // 2, self.config.head_size - rotated) if size]
        names = [f"{at}.swapped#piece{i}{suffix}" for i in range(count * len(sizes))]
        pieces = list(graph.multi_op("Split", names, heads, graph.ints(*sizes * count), axis=3))
        pieces[0 :: len(sizes)], pieces[1 :: len(sizes)] = pieces[1 :: len(sizes)], pieces[0 :: len(sizes)]
        swapped = graph.op("Concat", f"{at}.swapped{suffix}", *pieces, axis=3)
        if count not in self._rotary:
            self._rotary[count] = [
                graph.op("Concat", f"{table.name}#{count}", *[table] * count, axis=3) for table in self._rotary[1]
            ]
        cos, sin = self._rotary[count]
        straight = graph.op("Mul", f"{at}.times_cos{suffix}", heads, cos)
        crossed = graph.op("Mul", f"{at}.times_sin{suffix}", swapped, sin)
        return graph.op("Add", f"{at}.turned{suffix}", straight, crossed)

    def stream_norm(self, at: str, stream: ir.Value) -> ir.Value:
        scale = f"{at}.norm" if self.form.norms_have_scales else UNIT_SCALE
        return self.norm(f"{at}.input", stream, self.graph.weight(scale, [self.config.hidden_size]))

    def norm(self, name: str, state: ir.Value, scale: ir.Value) -> ir.Value:
        return self.graph.op("RMSNormalization", name, state, scale, axis=-1, epsilon=self.config.norm_epsilon)

    def reshape(self, name: str, value: ir.Value, *shape: int) -> ir.Value:
        return self.graph.op("Reshape", name, value, self.graph.ints(*shape))
