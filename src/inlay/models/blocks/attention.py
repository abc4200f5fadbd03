"""Causal self-attention with grouped queries, RoPE and a KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Backward, Block, Positions, Traced
from inlay.models.gradients import RmsNorm, softmax
from inlay.models.interface import CacheTensor
from inlay.models.layer import Layer

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig
    from inlay.models.decoder import DecoderBuilder


def score_tensors(layer: int) -> tuple[str, str]:
    """The names of the attention scores, before and after the mask is added."""
    return f"layer{layer}.scores", f"layer{layer}.masked"


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Block):
    """Attention with no scale of its own: that is folded into the queries' weights or the RoPE tables."""

    name = "attention"
    readers = ("q", "k", "v")
    writer = "o"

    norm_module: str = "input_layernorm"
    fused_module: str | None = None  # where the checkpoint holds the readers as one matrix
    writer_module: str = "self_attn.o_proj"
    qk_norm: bool = False

    def modules(self) -> dict[str, tuple[str, ...]]:
        if self.fused_module:
            return {self.fused_module: self.readers, self.writer_module: ("o",)}
        return {**{f"self_attn.{name}_proj": (name,) for name in self.readers}, self.writer_module: ("o",)}

    def projection_shapes(self, config: DecoderConfig) -> dict[str, tuple[int, int]]:
        queries = config.heads * config.head_size, config.hidden_size
        keys = config.kv_heads * config.head_size, config.hidden_size
        return {"q": queries, "k": keys, "v": keys, "o": queries[::-1]}

    def norms(self, config: DecoderConfig) -> dict[str, tuple[str, int]]:
        head_norms = {f"self_attn.{name}_norm": (name, config.head_size) for name in ("q", "k") if self.qk_norm}
        return super().norms(config) | head_norms

    def graph(self, builder: DecoderBuilder, layer: int, normed: ir.Value) -> ir.Value:
        graph = builder.graph
        config = builder.config
        at = f"layer{layer}"
        queries = builder.apply_rope(layer, f"{at}.q", self.heads(builder, layer, "q", normed))
        keys = builder.apply_rope(layer, f"{at}.k", self.heads(builder, layer, "k", normed))
        values = self.heads(builder, layer, "v", normed)
        keys = _after_the_cache(builder, CacheTensor("k", layer), keys)
        values = _after_the_cache(builder, CacheTensor("v", layer), values)

        # The query heads that share a key head become rows of one matrix, so keys and values are never repeated.
        queries = builder.reshape(f"{at}.q.grouped", queries, 1, config.kv_heads, -1, config.head_size)
        keys = graph.op("Transpose", f"{at}.k.columns", keys, perm=[0, 1, 3, 2])
        masked = self.masked_scores(builder, layer, queries, keys, builder.mask(layer))
        mixed = graph.op("MatMul", f"{at}.mixed", graph.op("Softmax", f"{at}.attention", masked, axis=-1), values)
        if builder.tokens != 1:
            mixed = builder.reshape(f"{at}.mixed.heads", mixed, 1, config.heads, -1, config.head_size)
            mixed = graph.op("Transpose", f"{at}.mixed.tokens", mixed, perm=[0, 2, 1, 3])
        merged = builder.reshape(f"{at}.merged", mixed, 1, -1, config.heads * config.head_size)
        return builder.project(layer, "o", merged)

    def masked_scores(
        self, builder: DecoderBuilder, layer: int, queries: ir.Value, keys: ir.Value, mask: ir.Value, piece: str = ""
    ) -> ir.Value:
        graph = builder.graph
        scores_name, masked_name = (name + piece for name in score_tensors(layer))
        if builder.config.score_cap:
            product = graph.op("MatMul", f"layer{layer}.uncapped{piece}", queries, keys)
            bounded = graph.op("Tanh", f"layer{layer}.bounded{piece}", product)
            scores = graph.op("Mul", scores_name, bounded, graph.weight(f"layer{layer}.scores.gain", [1]))
        else:
            scores = graph.op("MatMul", scores_name, queries, keys)
        return graph.op("Add", masked_name, scores, mask)

    def heads(self, builder: DecoderBuilder, layer: int, projection: str, normed: ir.Value) -> ir.Value:
        """The nodes of one of the readers, whose result is [1, heads, tokens, head size]."""
        size = builder.config.head_size
        count = builder.config.heads if projection == "q" else builder.config.kv_heads
        at = f"layer{layer}.{projection}"
        heads = builder.reshape(f"{at}.tokens", builder.project(layer, projection, normed), 1, -1, count, size)
        if self.qk_norm and projection != "v":
            heads = builder.norm(f"{at}.normed", heads, builder.graph.weight(f"{at}.norm", [size]))
        if builder.tokens == 1:
            return builder.reshape(f"{at}.heads", heads, 1, count, 1, size)
        return builder.graph.op("Transpose", f"{at}.heads", heads, perm=[0, 2, 1, 3])

    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        def split(rows: Floats) -> Floats:  # into [KV heads, heads to each, tokens, head size]
            heads = rows.reshape(len(rows), config.kv_heads, -1, config.head_size)
            return np.ascontiguousarray(heads.transpose(1, 2, 0, 3))

        def merge(heads: Floats) -> Floats:
            return heads.transpose(2, 0, 1, 3).reshape(heads.shape[2], -1)

        def swap_halves(heads: Floats) -> Floats:
            size = at.rotated_size
            return np.concatenate([heads[..., size // 2 : size], heads[..., : size // 2], heads[..., size:]], axis=-1)

        projected = {name: layer.project(name, normed) for name in self.readers}
        heads = {name: split(rows) for name, rows in projected.items()}
        norms = {name: RmsNorm(heads[name], layer.norms[name], config) for name in ("q", "k") if self.qk_norm}
        heads |= {name: norm.output for name, norm in norms.items()}
        cos, sin = at.rope or (np.float32(1), np.float32(0))
        queries, keys = (heads[name] * cos + swap_halves(heads[name]) * sin for name in ("q", "k"))
        scores = queries @ keys.swapaxes(-1, -2)
        if config.score_cap:
            scores = config.score_cap * np.tanh(scores)
        probabilities = softmax(scores + at.mask)

        mixed = merge(probabilities @ heads["v"])

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_mixed = split(gradient)
            at_probabilities = at_mixed @ heads["v"].swapaxes(-1, -2)
            at_scores = at_probabilities - np.einsum("...k,...k->...", at_probabilities, probabilities)[..., None]
            at_scores *= probabilities
            at_product = at_scores
            if config.score_cap:
                at_product = at_scores * (config.score_cap - scores * scores / config.score_cap)
            at_rope = {"q": at_product @ keys, "k": (at_product.swapaxes(-1, -2) @ queries).sum(axis=1, keepdims=True)}
            at_heads = {name: each * cos + swap_halves(each * sin) for name, each in at_rope.items()}
            at_heads |= {name: norm.backward(at_heads[name]) for name, norm in norms.items()}
            at_heads["v"] = (probabilities.swapaxes(-1, -2) @ at_mixed).sum(axis=1, keepdims=True)
            return {
                **{name: Traced(projected[name], merge(each)) for name, each in at_heads.items()},
                "q.rope": Traced(queries, at_rope["q"]),
                "k.all": Traced(keys, at_rope["k"]),
                "v.all": Traced(heads["v"], at_heads["v"]),
                "scores": Traced(scores, at_scores),
                "attention": Traced(probabilities, at_probabilities),
                "mixed": Traced(mixed, gradient),
            }

        return mixed, backward


def _after_the_cache(builder: DecoderBuilder, cache: CacheTensor, rows: ir.Value) -> ir.Value:
    """The cached rows, followed by the new ones. The Identity is where those take the cache's encoding."""
    new = builder.graph.op("Identity", cache.new, rows)
    past = builder.exchange_with_cache(cache, new)
    return builder.graph.op("Concat", f"layer{cache.layer}.{cache.kind}.all", past, new, axis=2)
