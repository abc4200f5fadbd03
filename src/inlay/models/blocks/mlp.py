"""The gated MLP with SiLU, also known as SwiGLU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Backward, Block, Positions
from inlay.models.layer import Layer

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig
    from inlay.models.decoder import DecoderBuilder


@dataclass(frozen=True)
class GatedMlp(Block):
    name = "mlp"
    norm_module = "post_attention_layernorm"
    readers = ("gate", "up")
    writer = "down"

    fused: bool = False  # The checkpoint holds the readers as one matrix.

    def modules(self) -> dict[str, tuple[str, ...]]:
        if self.fused:
            return {"mlp.gate_up_proj": self.readers, "mlp.down_proj": ("down",)}
        return {f"mlp.{name}_proj": (name,) for name in (*self.readers, "down")}

    def projection_shapes(self, config: DecoderConfig) -> dict[str, tuple[int, int]]:
        widening = config.intermediate_size, config.hidden_size
        return {"gate": widening, "up": widening, "down": widening[::-1]}

    def graph(self, builder: DecoderBuilder, layer: int, normed: ir.Value) -> ir.Value:
        graph = builder.graph
        gate = builder.project(layer, "gate", normed)
        silu = graph.op("Mul", f"layer{layer}.silu", gate, graph.op("Sigmoid", f"layer{layer}.sigmoid", gate))
        gated = graph.op("Mul", f"layer{layer}.gated", silu, builder.project(layer, "up", normed))
        return builder.project(layer, "down", gated)

    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        gate, up = (layer.project(name, normed) for name in self.readers)
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)

        def backward(gradient: Floats) -> dict[str, Floats]:
            scaled = gradient * sigmoid
            return {"gate": scaled * up * (1 + gate * (1 - sigmoid)), "up": scaled * gate}

        return gate * sigmoid * up, backward
