"""Decide how each tensor of any graph is held on the HTP."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from inlay.backends.qnn.constants import round_constant
from inlay.backends.qnn.spec import Hexagon
from inlay.graph.encodings import Encoding, Range
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, clamp_limits, data_inputs, setting_inputs, unsaturated_range
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import constant, is_float, is_private, name_of, operand
from inlay.graph.whole_numbers import whole_number_tensors
from inlay.place.plan import Plan
from inlay.quantize.encodings import ACTIVATION_BITS, fixed_encoding, with_headroom
from inlay.quantize.qdq import Form, NodeForms, Scheme
from inlay.results import Precision

_KEEPS_ENCODING = MOVES_DATA | {"Resize"}
_HAS_TYPED_SETTINGS = ("Clip", "OneHot", "Pad")
_SATURATE_THEIR_OUTPUT = ("Add", *MULTIPLIES)


@dataclass(frozen=True)
class HtpScheme(Scheme):
    target: Hexagon
    precisions: Mapping[str, Precision]  # by node; one that is absent runs in float, on the CPU
    ranges: Mapping[str, Range]
    given: Mapping[str, Encoding] = field(default_factory=dict)  # those of a model that came quantized
    exact_ranges: Mapping[str, Range] = field(default_factory=dict)  # that get no headroom, and may saturate
    whole_numbers: Collection[str] = ()  # counts, positions and masks, which must come through exactly

    @classmethod
    def of(cls, target: Hexagon, plan: Plan) -> HtpScheme:
        whole = whole_number_tensors(plan.graph)
        return cls(target, plan.precisions(), plan.ranges, plan.component.encodings, plan.exact_ranges, whole)

    def forms(self, node: ir.Node, clamp: ir.Node | None, made_in: Mapping[ir.Value, Form]) -> NodeForms:
        precision = self.precisions.get(name_of(node))
        reads = {index: value for index, value in data_inputs(node) if is_float(value)}
        makes = {
            i: (clamp or node).outputs[i] for i, value in enumerate(node.outputs) if value.name and is_float(value)
        }
        if precision is None or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            # It computes in float, but the tensors around it may have come with encodings.
            unrounded = {index: value for index, value in reads.items() if value not in made_in}
            return NodeForms(self._given_forms(unrounded), self._given_forms(makes))
        if precision == "fp16":
            if node.op_type in _HAS_TYPED_SETTINGS:
                reads |= {i: v for i, v in enumerate(node.inputs) if v and v in setting_inputs(node) and is_float(v)}
            return NodeForms(dict.fromkeys(reads, "half"), dict.fromkeys(makes, "half"))

        bits = ACTIVATION_BITS[precision]
        product = makes.get(0) if node.op_type in MULTIPLIES else None
        output_scale = float((self.given.get(name_of(product)) or self.encoding(product, bits)).scale) if product else 0
        held: dict[int, Encoding | QuantizedWeight] = {}
        for index, value in reads.items():
            if constant(value) is None:
                held[index] = self._operand_encoding(node, index, bits, made_in.get(value))
            else:
                scales = [np.asarray(each.scale) for each in held.values()]
                held[index] = round_constant(node, index, bits, scales, output_scale, self.target.has_16_bit_weights)
        forced = self._forced_result(node, next(iter(held.values())), bits) if held else None
        return NodeForms(
            held, {i: self.given.get(name_of(v)) or forced or self.encoding(v, bits) for i, v in makes.items()}
        )

    def _given_forms(self, values: Mapping[int, ir.Value]) -> dict[int, Form]:
        return {index: self.given.get(name_of(value), "float") for index, value in values.items()}

    @functools.cached_property
    def _given_encodings(self) -> set[Encoding]:
        return set(self.given.values())

    def _operand_encoding(self, node: ir.Node, index: int, bits: int, made_in: Form | None) -> Encoding:
        value = operand(node, index)
        source = made_in or self.given.get(name_of(value))
        is_given = source in self._given_encodings
        if index == 1 and node.op_type in MULTIPLIES and bits == 16 and not is_given:
            return self._multiplier(value)
        if isinstance(source, Encoding) and (source.bits == bits or node.op_type in MOVES_DATA):
            return source
        if isinstance(source, Encoding) and is_given:
            return source if index and node.op_type in MULTIPLIES else Encoding.unsigned(bits, *source.span)
        return self.encoding(value, bits)

    def _forced_result(self, node: ir.Node, first: Encoding | QuantizedWeight, bits: int) -> Encoding | None:
        """The encoding of the node's results, where that of its first operand settles it."""
        if isinstance(first, QuantizedWeight):
            first = Encoding(np.float32(first.scale.max()), first.zero_point.max())
        if node.op_type == "Log" and bits == 16:
            # The HTP's 16-bit Log overflows unless its result has room for the logarithm of every step.
            return Encoding.unsigned(16, math.log(first.scale), math.log(first.scale) + math.log(2**16))
        pads_with_zero = node.op_type == "Pad" and not any(map(is_float, setting_inputs(node)))
        return first if node.op_type in _KEEPS_ENCODING or pads_with_zero else None

    def encoding(self, value: ir.Value, bits: int) -> Encoding:
        name = name_of(value)
        producer = value.producer()
        if name in self.given and self.given[name].bits == bits:
            return self.given[name]
        if fixed := fixed_encoding(producer, bits):
            return fixed
        if name in self.exact_ranges:
            return Encoding.unsigned(bits, *self.exact_ranges[name])
        if name in self.whole_numbers and (exact := Encoding.for_whole_numbers(bits, *self.ranges[name])):
            return exact
        low, high = with_headroom(self.ranges[name]) if bits == 16 else self.ranges[name]
        least, most = clamp_limits(producer) or (-np.inf, np.inf)
        # The HTP spreads a function's table over its input's range, so a narrower range is also a finer table.
        first, last = unsaturated_range(value)
        return Encoding.unsigned(bits, max(low, least, first), min(high, most, last))

    def _multiplier(self, value: ir.Value) -> Encoding:
        """The encoding of the right side of a product of two activations: the HTP takes only 8 bits, centred."""
        low, high = self.ranges[name_of(value)]
        peak = max(-low, high)
        return Encoding.signed(8, 127 if peak <= 127 and name_of(value) in self.whole_numbers else peak)

    def absorbed_clamp(self, node: ir.Node) -> ir.Node | None:
        output = node.outputs[0]
        if node.op_type not in _SATURATE_THEIR_OUTPUT or not is_private(output) or name_of(output) in self.given:
            return None
        (clamp,) = output.consumers()
        limits = clamp_limits(clamp)
        precision = self.precisions.get(name_of(node))
        if (
            limits is None
            or precision not in ACTIVATION_BITS
            or self.precisions.get(name_of(clamp)) not in ACTIVATION_BITS
        ):
            return None
        result = name_of(clamp.outputs[0])
        encoding = self.given.get(result) or self.encoding(clamp.outputs[0], ACTIVATION_BITS[precision])
        low, high = encoding.span
        fits = low >= limits[0] - encoding.scale and high <= limits[1] + encoding.scale
        return clamp if fits and encoding.bits == ACTIVATION_BITS[precision] and clamp.inputs[0] is output else None
