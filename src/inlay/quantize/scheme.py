"""Decide how each tensor of any graph is held on the NPU."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import MOVES_DATA, clamp_limits, data_inputs, telling_range
from inlay.graph.values import constant, is_float, is_private, name_of
from inlay.quantize.calibrate import Range
from inlay.quantize.encodings import Encoding, with_headroom
from inlay.results import Precision
from inlay.targets import Hexagon

Form = Encoding | Literal["float", "half"]
BITS: dict[Precision, int] = {"w8a8": 8, "w8a16": 16}
# The HTP writes these operators' results in one encoding only.
_FIXED_RANGES: dict[str, tuple[float, float]] = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_KEEP_WHOLE_NUMBERS = MOVES_DATA | {
    "Abs",
    "Add",
    "Concat",
    "CumSum",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "ReduceSum",
    "Sub",
    "Where",
}
_SATURATE_THEIR_OUTPUT = ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Scheme:
    target: Hexagon
    precisions: Mapping[str, Precision]  # by node; one that is absent runs in float, on the CPU
    ranges: Mapping[str, Range]
    given: Mapping[str, Encoding] = field(default_factory=dict)  # those of a model that came quantized
    exact_ranges: Mapping[str, Range] = field(default_factory=dict)  # that get no headroom, and may saturate
    whole_numbers: Collection[str] = ()  # counts, positions and masks, which must come through exactly

    def encoding(self, value: ir.Value, bits: int) -> Encoding:
        name, producer = name_of(value), value.producer()
        if name in self.given and self.given[name].bits == bits:
            return self.given[name]
        if producer is not None and producer.op_type in _FIXED_RANGES:
            least, most = _FIXED_RANGES[producer.op_type]
            steps = 2**bits / (most - least)
            return Encoding(np.float32(1 / steps), np.dtype(f"uint{bits}").type(-least * steps))
        if name in self.exact_ranges:
            return Encoding.unsigned(bits, *self.exact_ranges[name])
        if name in self.whole_numbers and (exact := Encoding.for_whole_numbers(bits, *self.ranges[name])):
            return exact
        low, high = with_headroom(self.ranges[name]) if bits == 16 else self.ranges[name]
        least, most = clamp_limits(producer) or (-np.inf, np.inf)
        # The HTP spreads a function's table over its input's range, so a narrower range is also a finer table.
        first, last = telling_range(value)
        return Encoding.unsigned(bits, max(low, least, first), min(high, most, last))

    def logarithm(self, argument: Encoding) -> Encoding:
        """The HTP's 16-bit Log overflows unless its result has room for the logarithm of every step."""
        return Encoding.unsigned(16, math.log(argument.scale), math.log(argument.scale) + math.log(2**16))

    def multiplier(self, value: ir.Value) -> Encoding:
        """For the right side of a product of two activations, which the HTP takes only at 8 bits, and centred."""
        low, high = self.ranges[name_of(value)]
        peak = max(-low, high)
        return Encoding.signed(8, 127 if peak <= 127 and name_of(value) in self.whole_numbers else peak)

    def absorbed_clamp(self, node: ir.Node) -> ir.Node | None:
        """A Relu or Clip after the node that the node's own saturation can stand for."""
        output = node.outputs[0]
        if node.op_type not in _SATURATE_THEIR_OUTPUT or not is_private(output) or name_of(output) in self.given:
            return None
        (clamp,) = output.consumers()
        limits, precision = clamp_limits(clamp), self.precisions.get(name_of(node))
        if limits is None or precision not in BITS or self.precisions.get(name_of(clamp)) not in BITS:
            return None
        result = name_of(clamp.outputs[0])
        encoding = self.given.get(result) or self.encoding(clamp.outputs[0], BITS[precision])
        low, high = encoding.span
        fits = low >= limits[0] - encoding.scale and high <= limits[1] + encoding.scale
        return clamp if fits and encoding.bits == BITS[precision] and clamp.inputs[0] is output else None


def whole_number_tensors(graph: ir.Graph) -> set[str]:
    """The float tensors that hold whole numbers for any input."""
    found: set[str] = set()

    def is_whole(value: ir.Value) -> bool:
        array = constant(value)
        if array is not None and is_float(value):
            return bool(np.abs(array).max(initial=0) < 2**11 and (array == np.rint(array)).all())
        return not is_float(value) or value.name in found

    for node in graph:
        keeps = node.op_type in _KEEP_WHOLE_NUMBERS or node.op_type == "Cast"
        if node.op_type in ("Ceil", "Floor", "Round") or (keeps and all(is_whole(v) for _, v in data_inputs(node))):
            found.update(name_of(value) for value in node.outputs if is_float(value))
    return found
