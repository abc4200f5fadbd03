"""The MLPs: gated, also known as SwiGLU or GeGLU, and plain. GELU is in its tanh form."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.blocks.arithmetic import gelu, silu
from inlay.models.blocks.block import Backward, Block, Neurons, SideInputs, Traced
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Block):
    name = "mlp"
    readers = ("gate", "up")
    writer = "down"
    neurons = Neurons("gated", scaled_in="gated", operand=1, factor="up")

    norm_module: str = "post_attention_layernorm"
    # A checkpoint may hold the readers as one matrix, in this module.
    fused_module: str | None = None
    gate_module: str = "mlp.gate_proj"
    up_module: str = "mlp.up_proj"
    writer_module: str = "mlp.down_proj"
    # The gate's activation is SiLU, unless this is set.
    gelu: bool = False

    def modules(self) -> dict[str, tuple[str, ...]]:
        if self.fused_module:
            return {self.fused_module: self.readers, self.writer_module: ("down",)}
        return {self.gate_module: ("gate",), self.up_module: ("up",), self.writer_module: ("down",)}

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        wide = settings.intermediate_size
        narrow = settings.hidden_size
        return {"gate": (wide, narrow), "up": (wide, narrow), "down": (narrow, wide)}

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        gate = builder.project("gate", normed)
        if self.gelu:
            activated = builder.op("Gelu", "gelu", gate, approximate="tanh")
        else:
            sigmoid = builder.op("Sigmoid", "sigmoid", gate)
            activated = builder.op("Mul", "silu", gate, sigmoid)
        up = builder.project("up", normed)
        gated = builder.op("Mul", "gated", activated, up)
        return builder.project("down", gated)

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        gate = layer.project("gate", normed)
        up = layer.project("up", normed)
        if self.gelu:
            activation = "gelu"
            activated, slope = gelu(gate)
        else:
            activation = "silu"
            activated, slope = silu(gate)
        gated = activated * up

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_activated = gradient * up
            return {
                "gate": Traced(gate, at_activated * slope),
                activation: Traced(activated, at_activated),
                "up": Traced(up, gradient * activated),
                "gated": Traced(gated, gradient),
            }

        return gated, backward

    def equalize(self, layer: Layer, settings: LayerSettings) -> None:
        equalize_neurons(layer)


@dataclass(frozen=True, kw_only=True)
class PlainMlp(Block):
    name = "mlp"
    readers = ("up",)
    writer = "down"
    neurons = Neurons("gelu", scaled_in="down", operand=0, factor="gelu")

    def modules(self) -> dict[str, tuple[str, ...]]:
        return {"mlp.c_fc": ("up",), "mlp.c_proj": ("down",)}

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        wide = settings.intermediate_size
        narrow = settings.hidden_size
        return {"up": (wide, narrow), "down": (narrow, wide)}

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        up = builder.project("up", normed)
        activated = builder.op("Gelu", "gelu", up, approximate="tanh")
        return builder.project("down", activated)

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        up = layer.project("up", normed)
        activated, slope = gelu(up)

        def backward(gradient: Floats) -> dict[str, Traced]:
            return {"up": Traced(up, gradient * slope), "gelu": Traced(activated, gradient)}

        return activated, backward


def equalize_neurons(layer: Layer, factor: str = "up", writer: str = "down") -> None:
    """Give every neuron of a gated block weights of about one size in the `writer`, where all of them share each step.
    The projection that is their `factor` undoes it, at no cost, as it has a step for each neuron."""
    matrix = layer.matrices[writer]
    squared_sizes = np.einsum("oi,oi->i", matrix, matrix)
    sizes = np.sqrt(squared_sizes / (squared_sizes.mean() + 1e-30) + 0.1)
    layer.matrices[writer] = matrix / sizes
    layer.scale_outputs(factor, sizes)
