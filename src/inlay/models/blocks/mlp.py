"""The MLPs: gated, also known as SwiGLU or GeGLU, and plain. GELU is in its tanh form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Backward, Block, Neurons, Positions, Traced
from inlay.models.layer import Layer

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig
    from inlay.models.decoder import DecoderBuilder


_GELU_SLOPE = (2 / np.pi) ** 0.5
_GELU_CUBE = 0.044715


def _activation(x: Floats, *, gelu: bool) -> tuple[Floats, Floats]:
    """The value and the derivative. Both functions are x times a sigmoid, whose tanh form cannot overflow."""
    inner = _GELU_SLOPE * (x + _GELU_CUBE * x * x * x) if gelu else 0.5 * x
    inner_slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBE * x * x) if gelu else 0.5
    sigmoid = 0.5 + 0.5 * np.tanh(inner)
    return x * sigmoid, sigmoid * (1 + 2 * x * (1 - sigmoid) * inner_slope)


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Block):
    name = "mlp"
    readers = ("gate", "up")
    writer = "down"
    neurons = Neurons("gated", scaled_in="gated", operand=1, factor="up")

    norm_module: str = "post_attention_layernorm"
    gelu: bool = False  # in the place of SiLU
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
        if self.gelu:
            opened = graph.op("Gelu", f"layer{layer}.gelu", gate, approximate="tanh")
        else:
            opened = graph.op("Mul", f"layer{layer}.silu", gate, graph.op("Sigmoid", f"layer{layer}.sigmoid", gate))
        gated = graph.op("Mul", f"layer{layer}.gated", opened, builder.project(layer, "up", normed))
        return builder.project(layer, "down", gated)

    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        gate, up = (layer.project(name, normed) for name in self.readers)
        opened, slope = _activation(gate, gelu=self.gelu)
        gated = opened * up

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_opened = gradient * up
            return {
                "gate": Traced(gate, at_opened * slope),
                "gelu" if self.gelu else "silu": Traced(opened, at_opened),
                "up": Traced(up, gradient * opened),
                "gated": Traced(gated, gradient),
            }

        return gated, backward


@dataclass(frozen=True, kw_only=True)
class PlainMlp(Block):
    name = "mlp"
    readers = ("up",)
    writer = "down"
    neurons = Neurons("gelu", scaled_in="down", operand=0, factor="gelu")

    def modules(self) -> dict[str, tuple[str, ...]]:
        return {"mlp.c_fc": ("up",), "mlp.c_proj": ("down",)}

    def projection_shapes(self, config: DecoderConfig) -> dict[str, tuple[int, int]]:
        widening = config.intermediate_size, config.hidden_size
        return {"up": widening, "down": widening[::-1]}

    def graph(self, builder: DecoderBuilder, layer: int, normed: ir.Value) -> ir.Value:
        opened = builder.graph.op(
            "Gelu", f"layer{layer}.gelu", builder.project(layer, "up", normed), approximate="tanh"
        )
        return builder.project(layer, "down", opened)

    def forward(self, layer: Layer, config: DecoderConfig, normed: Floats, at: Positions) -> tuple[Floats, Backward]:
        up = layer.project("up", normed)
        opened, slope = _activation(up, gelu=True)
        return opened, lambda gradient: {"up": Traced(up, gradient * slope), "gelu": Traced(opened, gradient)}
