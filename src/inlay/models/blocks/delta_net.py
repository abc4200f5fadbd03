"""Gated DeltaNet, the linear attention of Qwen3.5: each head keeps a matrix from keys to values, and corrects it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, Field, model_validator

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.models.blocks.arithmetic import RmsNorm, sigmoid, silu
from inlay.models.blocks.block import Backward, Block, Neurons, Parameter, SideInputs, Traced
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.blocks.convolution import MOST_TAPS, CausalConvolution
from inlay.models.blocks.delta_graph import decay_rates, delta_encodings, delta_rule
from inlay.models.blocks.delta_rule import DeltaInputs, DeltaRule
from inlay.models.blocks.storage import FLOAT_STATES, StateStorage
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec

# This is added to the squared length of a query or a key.
_LENGTH_EPSILON = 1e-6
# The output's norm has its epsilon in a channel. This one only keeps padding's rows from 0 / 0.
_SPARE_EPSILON = 1e-10
# A head that calibration left nearly silent may not stay so.
_MOST_UNEVEN_HEADS = 256


class _Settings(BaseModel):
    taps: int = Field(ge=2, le=MOST_TAPS, alias="linear_conv_kernel_dim")
    key_heads: int = Field(ge=1, le=2**12, alias="linear_num_key_heads")
    key_size: int = Field(ge=1, le=2**12, alias="linear_key_head_dim")
    heads: int = Field(ge=1, le=2**12, alias="linear_num_value_heads")
    value_size: int = Field(ge=1, le=2**12, alias="linear_value_head_dim")

    @model_validator(mode="after")
    def _heads_share_keys_evenly(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError('"linear_num_key_heads" does not divide "linear_num_value_heads"')
        return self


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Block):
    """Heads differ widely in how much they write, and all share one encoding of the state. So each head's values are
    multiplied by a gain of its own. The norm of each head's output undoes that, but for its epsilon. That is therefore
    one more channel of the output, the head's `floor`, which has the gain too."""

    name = "delta_net"
    readers = ("qk", "v", "z", "b", "a")
    writer = "out"
    neurons = Neurons("let_out", scaled_in="let_out", operand=1, factor="z.silu")

    norm_module: str = "input_layernorm"
    taps: int = 4
    key_heads: int = 16
    key_size: int = 128
    heads: int = 32
    value_size: int = 128

    def configured(self, config_json: Mapping[str, Any]) -> Self:
        return replace(self, **_Settings.model_validate(config_json).model_dump())

    def modules(self) -> dict[str, tuple[str, ...]]:
        modules: dict[str, tuple[str, ...]] = {"linear_attn.in_proj_qkv": ("qk", "v")}
        for name in ("z", "b", "a"):
            modules[f"linear_attn.in_proj_{name}"] = (name,)
        modules["linear_attn.out_proj"] = ("out",)
        return modules

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        values = self._of_values.channels
        outputs = {"qk": self._of_keys.channels, "v": values, "z": values, "b": self.heads, "a": self.heads}
        shapes = {name: (count, settings.hidden_size) for name, count in outputs.items()}
        shapes["out"] = (settings.hidden_size, values)
        return shapes

    def parameters(self, settings: LayerSettings) -> dict[str, Parameter]:
        channels = self._of_keys.channels + self._of_values.channels
        return {
            "linear_attn.conv1d.weight": Parameter("kernel", (channels, 1, self.taps)),
            "linear_attn.A_log": Parameter("log_speeds", (self.heads,)),
            "linear_attn.dt_bias": Parameter("step_bias", (self.heads,)),
            # Unlike the family's other norms, this one is stored with no offset.
            "linear_attn.norm.weight": Parameter("output_scale", (self.value_size,)),
        }

    def states(self, settings: LayerSettings, storage: StateStorage) -> tuple[StateSpec, ...]:
        matrices = storage.state("recurrent", "memory", settings.index, (1, self.heads, self.value_size, self.key_size))
        return self._of_keys.window(settings, storage), self._of_values.window(settings, storage), matrices

    def fold(self, layer: Layer, settings: LayerSettings) -> None:
        parameters = layer.parameters
        of_keys, of_values = np.split(parameters.pop("kernel"), [self._of_keys.channels])
        self._of_keys.take_kernel(layer, of_keys)
        self._of_values.take_kernel(layer, of_values)
        parameters["speeds"] = np.exp(parameters["log_speeds"])
        parameters["value_gains"] = np.ones((self.heads, 1), np.float32)
        layer.norms["directions"] = np.full(self.key_size, self.key_size**-0.5, np.float32)

        # The model divides its queries by the root of their size. Here the floor grows by as much instead.
        floor = math.sqrt(settings.norm_epsilon * self.value_size * self.key_size)
        parameters["floors"] = np.full((1, 1, self.heads, 1), floor, np.float32)
        for_one_more_channel = math.sqrt(self.value_size / (self.value_size + 1))
        layer.norms["floored"] = np.pad(parameters.pop("output_scale") * for_one_more_channel, (0, 1))

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        key_window, value_window, memory = builder.states
        tokens = builder.fixed_tokens
        queries, keys = self._unit_queries_and_keys(builder, key_window, normed)
        values = _silu(builder, "v", self._of_values.graph(builder, value_window, builder.project("v", normed)))
        values = builder.reshape("v.heads", values, 1, tokens, self.heads, self.value_size)
        values = builder.op("Mul", "values", values, builder.parameter("value_gains", [self.heads, 1]))
        strengths = builder.op("Sigmoid", "strengths", builder.project("b", normed))
        steps = builder.op("Add", "steps", builder.project("a", normed), builder.parameter("step_bias", [self.heads]))
        rates = decay_rates(builder, steps, self.heads)

        read_out = delta_rule(builder, memory, queries, keys, values, strengths, rates)
        gate = _silu(builder, "z", builder.project("z", normed))
        return builder.project("out", builder.op("Mul", "let_out", self._normed(builder, read_out), gate))

    def _unit_queries_and_keys(self, builder: BlockBuilder, window: StateSpec, normed: ir.Value) -> list[ir.Value]:
        """Each is [1, tokens, heads, key size], with a copy for each of the value heads that share it."""
        tokens = builder.fixed_tokens
        rows = _silu(builder, "qk", self._of_keys.graph(builder, window, builder.project("qk", normed)))
        both = builder.reshape("qk.heads", rows, 1, tokens, 2 * self.key_heads, self.key_size)
        both = builder.norm("directions", both, self.key_size, epsilon=_LENGTH_EPSILON / self.key_size)
        copies = [both] * (self.heads // self.key_heads)
        if len(copies) > 1:
            both = builder.op("Concat", "directions#copies", *copies, axis=3)
        both = builder.reshape("directions", both, 1, tokens, 2 * self.heads, self.key_size)
        names = [f"{both.name}#queries", f"{both.name}#keys"]
        return list(builder.graph.multi_op("Split", names, both, axis=2, num_outputs=2))

    def _normed(self, builder: BlockBuilder, read_out: ir.Value) -> ir.Value:
        tokens = builder.fixed_tokens
        ints = builder.graph.ints
        floors = builder.parameter("floors", [1, 1, self.heads, 1])
        if tokens > 1:
            is_real = builder.reshape("real_column", builder.real_tokens(), 1, tokens, 1, 1)
            floors = builder.op("Mul", "floor_rows", floors, is_real)
        floored = builder.op("Concat", "floored", read_out, floors, axis=3)
        normed = builder.norm("floored", floored, self.value_size + 1, epsilon=_SPARE_EPSILON)
        normed = builder.op("Slice", "floored.normed#values", normed, ints(0), ints(self.value_size), ints(3))
        return builder.reshape("floored.normed#rows", normed, 1, tokens, -1)

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        tokens = len(normed)
        parameters = layer.parameters
        copies = self.heads // self.key_heads
        projected = {name: layer.project(name, normed) for name in self.readers}

        key_rows, key_slopes = silu(self._of_keys.forward(layer, projected["qk"]))
        key_heads = _heads_first(key_rows, 2 * self.key_heads)
        lengths = RmsNorm(key_heads, layer.norms["directions"], _LENGTH_EPSILON / self.key_size)
        queries, keys = np.split(np.repeat(lengths.output, copies, axis=0), 2)
        value_rows, value_slopes = silu(self._of_values.forward(layer, projected["v"]))
        gains = parameters["value_gains"][:, None]
        values = _heads_first(value_rows, self.heads) * gains
        strengths = _heads_first(sigmoid(projected["b"]), self.heads)
        steps = projected["a"] + parameters["step_bias"]
        rates = _heads_first(np.logaddexp(0, steps) * parameters["speeds"], self.heads)

        rule = DeltaRule(DeltaInputs(queries, keys, values, strengths, rates))
        floors = np.broadcast_to(parameters["floors"].reshape(-1, 1, 1), (self.heads, tokens, 1))
        norm = RmsNorm(np.concatenate([rule.outputs, floors], axis=2), layer.norms["floored"], _SPARE_EPSILON)
        read_out = _tokens_first(norm.output[..., :-1])
        gate, gate_slopes = silu(projected["z"])
        let_out = read_out * gate

        def backward(gradient: Floats) -> dict[str, Traced]:
            at_normed = np.pad(_heads_first(gradient * gate, self.heads), ((0, 0), (0, 0), (0, 1)))
            at_outputs = norm.backward(at_normed)[..., :-1]
            at = rule.backward(at_outputs)
            at_copies = np.concatenate([at.queries, at.keys]).reshape(-1, copies, tokens, self.key_size)
            at_key_rows = _tokens_first(lengths.backward(at_copies.sum(axis=1)))
            gradients = {
                "qk": self._of_keys.backward(layer, at_key_rows * key_slopes),
                "v": self._of_values.backward(layer, _tokens_first(at.values * gains) * value_slopes),
                "z": gradient * read_out * gate_slopes,
                "b": _tokens_first(at.strengths * strengths * (1 - strengths)),
                "a": _tokens_first(at.rates) * parameters["speeds"] * sigmoid(steps),
            }
            tensors = {name: Traced(projected[name], gradients[name]) for name in self.readers}
            tensors["qk.silu"] = Traced(key_rows, at_key_rows)
            tensors["values"] = Traced(values, at.values)
            tensors["read_out"] = Traced(rule.outputs, at_outputs)
            tensors["let_out"] = Traced(let_out, gradient)
            return tensors

        return let_out, backward

    def state_peaks(self, layer: Layer, settings: LayerSettings, stream: Floats) -> Floats:
        """The most that a token asks each head to write."""
        normed = RmsNorm(stream, None, settings.norm_epsilon).output
        values, _ = silu(self._of_values.forward(layer, layer.project("v", normed)))
        sizes = np.abs(values).reshape(len(stream), self.heads, -1).max(axis=2)
        peaks: Floats = (sizes * sigmoid(layer.project("b", normed))).max(axis=0)
        return np.maximum(peaks, max(float(peaks.max()) / _MOST_UNEVEN_HEADS, 1e-6))

    def balance_states(self, layer: Layer, settings: LayerSettings, peaks: Floats) -> None:
        layer.parameters["value_gains"] = layer.parameters["value_gains"] / peaks[:, None]
        layer.parameters["floors"] = layer.parameters["floors"] / peaks[:, None]

    def encodings(self, settings: LayerSettings, ranges: Mapping[str, Range], rope_gain: float) -> dict[str, Encoding]:
        *_, memory = self.states(settings, FLOAT_STATES)
        encodings = delta_encodings(settings, memory, ranges)
        encodings[settings.tensor("directions.normed")] = Encoding.centred_uint16(1.0)
        encodings[settings.tensor("real_column")] = Encoding.uint16(0.0, 1.0)
        return encodings

    @property
    def _of_keys(self) -> CausalConvolution:
        return CausalConvolution("qk", self.taps, 2 * self.key_heads * self.key_size)

    @property
    def _of_values(self) -> CausalConvolution:
        return CausalConvolution("v", self.taps, self.heads * self.value_size)


def _silu(builder: BlockBuilder, name: str, rows: ir.Value) -> ir.Value:
    return builder.op("Mul", f"{name}.silu", rows, builder.op("Sigmoid", f"{name}.sigmoid", rows))


def _heads_first(rows: Floats, heads: int) -> Floats:
    return rows.reshape(len(rows), heads, -1).swapaxes(0, 1)


def _tokens_first(heads: Floats) -> Floats:
    return heads.swapaxes(0, 1).reshape(heads.shape[1], -1)
