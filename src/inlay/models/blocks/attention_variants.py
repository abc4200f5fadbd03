"""Self-attention with a gate on its output, with a norm of its values, or over the cache of an earlier layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.blocks.arithmetic import sigmoid
from inlay.models.blocks.attention import CacheBackward, SelfAttention
from inlay.models.blocks.block import Backward, Block, SideInputs, Traced
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.blocks.storage import StateStorage
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec


@dataclass(frozen=True, kw_only=True)
class GatedAttention(SelfAttention):
    """As in Qwen3.5, a sigmoid of one more projection scales each channel of the heads' mixes."""

    readers = ("q", "k", "v", "mix_gate")

    def modules(self) -> dict[str, tuple[str, ...]]:
        return super().modules() | {"self_attn.q_proj": ("q", "mix_gate")}

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        shapes = super().projection_shapes(settings)
        return shapes | {"mix_gate": shapes["q"]}

    def unpack(self, layer: Layer, settings: LayerSettings) -> None:
        """The checkpoint has each head's gate right after its query."""
        for weights in (layer.matrices, layer.biases):
            if "q" in weights:
                shape = weights["q"].shape
                by_head = np.concatenate([weights["q"], weights["mix_gate"]]).reshape(settings.heads, 2, -1)
                weights["q"] = by_head[:, 0].reshape(shape)
                weights["mix_gate"] = by_head[:, 1].reshape(shape)

    def written(self, builder: BlockBuilder, normed: ir.Value, merged: ir.Value) -> ir.Value:
        opened = builder.op("Sigmoid", "mix_opened", builder.project("mix_gate", normed))
        return builder.project("o", builder.op("Mul", "gated_mix", merged, opened))

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        mixed, through_attention = super().forward(layer, settings, normed, side)
        gate = layer.project("mix_gate", normed)
        opened = sigmoid(gate)
        gated = mixed * opened

        def backward(gradient: Floats) -> dict[str, Traced]:
            tensors = through_attention(gradient * opened)
            tensors["mix_gate"] = Traced(gate, gradient * gated * (1 - opened))
            tensors["gated_mix"] = Traced(gated, gradient)
            return tensors

        return gated, backward

    def equalize(self, layer: Layer, settings: LayerSettings) -> None:
        """The values cannot be rotated, as the gate reads their channels before the output projection undoes that."""


@dataclass(frozen=True, kw_only=True)
class NormedAttention(SelfAttention):
    """As in Gemma 4, each head of the values has a norm too, with no scale."""

    qk_norm: bool = True
    # If this is set, the keys' projection gives the values too.
    keys_are_values: bool = False

    def configured(self, config_json: Mapping[str, Any]) -> Block:
        if config_json.get("cache_of") is not None:
            return BorrowedAttention(post_norm_module=self.post_norm_module)
        return replace(self, keys_are_values=bool(config_json.get("attention_k_eq_v")))

    @property
    def normed_heads(self) -> tuple[str, ...]:
        return ("q", "k", "v")

    def modules(self) -> dict[str, tuple[str, ...]]:
        modules = super().modules()
        if self.keys_are_values:
            del modules["self_attn.v_proj"]
        return modules

    def unpack(self, layer: Layer, settings: LayerSettings) -> None:
        layer.norms["v"] = np.ones(settings.head_size, np.float32)
        if not self.keys_are_values:
            return
        for weights in (layer.matrices, layer.biases):
            if "k" in weights:
                weights["v"] = weights["k"].copy()


@dataclass(frozen=True, kw_only=True)
class BorrowedAttention(SelfAttention):
    """It has only queries. Its keys and values are those of the layer that the settings' `cache_of` names."""

    readers = ("q",)
    unused_modules = ("self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm")

    qk_norm: bool = True

    def states(self, settings: LayerSettings, storage: StateStorage) -> tuple[StateSpec, ...]:
        return ()

    def traced_cache(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Floats, CacheBackward]:
        cache = side.lent_caches[settings.cache_layer]

        def backward(at_keys: Floats, at_values: Floats) -> dict[str, Traced]:
            cache.at_keys += at_keys
            cache.at_values += at_values
            return {}

        return cache.keys, cache.values, backward
