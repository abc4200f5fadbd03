"""Short causal convolutions, channel by channel, and the gated block that LFM2 makes of one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, Field

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Backward, Block, Neurons, Parameter, SideInputs, Traced
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.blocks.mlp import equalize_neurons
from inlay.models.blocks.storage import StateStorage
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec

# Each tap is a product and a sum in the graph.
MOST_TAPS = 16


@dataclass(frozen=True)
class CausalConvolution:
    """Each channel of a token, from that channel of the last `taps` tokens. Its tensors' names start with `name`."""

    name: str
    taps: int
    channels: int

    def window(self, settings: LayerSettings, storage: StateStorage) -> StateSpec:
        return storage.state("window", f"{self.name}_rows", settings.index, (1, self.taps - 1, self.channels))

    def take_kernel(self, layer: Layer, kernel: Floats) -> None:
        """Store a checkpoint's [channels, 1, taps] as a vector for each tap, which is rounded by itself."""
        for tap in range(self.taps):
            layer.parameters[self._weight(tap)] = np.ascontiguousarray(kernel[:, 0, tap])

    def graph(self, builder: BlockBuilder, window: StateSpec, rows: ir.Value) -> ir.Value:
        ints = builder.graph.ints
        new = builder.state_output(window, rows)
        joined = builder.op("Concat", f"{self.name}.rows", builder.state_input(window), new, axis=1)

        def term(tap: int, delayed: ir.Value) -> ir.Value:
            weight = builder.parameter(self._weight(tap), [self.channels])
            return builder.op("Mul", f"{self.name}.term{tap}", delayed, weight)

        total = term(self.taps - 1, new)
        for tap in range(self.taps - 1):
            end = ints(tap + builder.fixed_tokens)
            delayed = builder.op("Slice", f"{self.name}.rows#{tap}", joined, ints(tap), end, ints(1))
            total = builder.op("Add", f"{self.name}.sum{tap}", total, term(tap, delayed))
        return total

    def forward(self, layer: Layer, rows: Floats) -> Floats:
        padded = np.pad(rows, ((self.taps - 1, 0), (0, 0)))
        total = np.zeros_like(rows)
        for tap in range(self.taps):
            total += padded[tap : tap + len(rows)] * layer.parameters[self._weight(tap)]
        return total

    def backward(self, layer: Layer, gradient: Floats) -> Floats:
        """The gradient is the same convolution, against the order of the tokens."""
        return self.forward(layer, gradient[::-1])[::-1]

    def _weight(self, tap: int) -> str:
        return f"{self.name}_tap{tap}"


class _Settings(BaseModel):
    taps: int = Field(ge=2, le=MOST_TAPS, alias="conv_L_cache")
    has_bias: bool = Field(alias="conv_bias")


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Block):
    """out(exit_gate * convolution(entry_gate * signal)), with no activation."""

    name = "convolution"
    readers = ("entry_gate", "exit_gate", "signal")
    writer = "out"
    neurons = Neurons("let_out", scaled_in="let_out", operand=1, factor="exit_gate")

    taps: int = 3
    has_bias: bool = False

    def configured(self, config_json: Mapping[str, Any]) -> Self:
        settings = _Settings.model_validate(config_json)
        return replace(self, taps=settings.taps, has_bias=settings.has_bias)

    def modules(self) -> dict[str, tuple[str, ...]]:
        return {"conv.in_proj": self.readers, "conv.out_proj": (self.writer,)}

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        return dict.fromkeys((*self.readers, self.writer), (settings.hidden_size, settings.hidden_size))

    def parameters(self, settings: LayerSettings) -> dict[str, Parameter]:
        parameters = {"conv.conv.weight": Parameter("kernel", (settings.hidden_size, 1, self.taps))}
        if self.has_bias:
            parameters["conv.conv.bias"] = Parameter("kernel_bias", (settings.hidden_size,))
        return parameters

    def states(self, settings: LayerSettings, storage: StateStorage) -> tuple[StateSpec, ...]:
        return (self._convolution(settings).window(settings, storage),)

    def fold(self, layer: Layer, settings: LayerSettings) -> None:
        self._convolution(settings).take_kernel(layer, layer.parameters.pop("kernel"))

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        (window,) = builder.states
        let_in = builder.op("Mul", "let_in", builder.project("entry_gate", normed), builder.project("signal", normed))
        convolved = self._convolution(builder.settings).graph(builder, window, let_in)
        if self.has_bias:
            bias = builder.parameter("kernel_bias", [builder.settings.hidden_size])
            convolved = builder.op("Add", "convolved", convolved, bias)
        let_out = builder.op("Mul", "let_out", convolved, builder.project("exit_gate", normed))
        return builder.project("out", let_out)

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        convolution = self._convolution(settings)
        entry_gate, exit_gate, signal = (layer.project(name, normed) for name in self.readers)
        let_in = entry_gate * signal
        convolved = convolution.forward(layer, let_in) + layer.parameters.get("kernel_bias", np.float32(0))
        let_out = convolved * exit_gate

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_let_in = convolution.backward(layer, gradient * exit_gate)
            return {
                "entry_gate": Traced(entry_gate, at_let_in * signal),
                "exit_gate": Traced(exit_gate, gradient * convolved),
                "signal": Traced(signal, at_let_in * entry_gate),
                "let_in": Traced(let_in, at_let_in),
                "let_out": Traced(let_out, gradient),
            }

        return let_out, backward

    def equalize(self, layer: Layer, settings: LayerSettings) -> None:
        equalize_neurons(layer, "exit_gate", "out")

    def _convolution(self, settings: LayerSettings) -> CausalConvolution:
        return CausalConvolution("conv", self.taps, settings.hidden_size)
