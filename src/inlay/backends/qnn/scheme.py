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
from inlay.graph.encodings import Encoding
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, clamp_limits, data_inputs, setting_inputs, unsaturated_range
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.ranges import Range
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
    # A node that is not named here runs in float, on the CPU.
    precisions: Mapping[str, Precision]
    ranges: Mapping[str, Range]
    # These are the encodings of a model that came quantized.
    given: Mapping[str, Encoding] = field(default_factory=dict)
    # These ranges get no headroom, and may saturate.
    exact_ranges: Mapping[str, Range] = field(default_factory=dict)
    # These tensors hold counts, positions or masks, which must come through exactly.
    whole_numbers: Collection[str] = ()
    # At 8 bits these take the place of the `ranges`.
    clipped_ranges: Mapping[str, Range] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Hexagon, plan: Plan) -> HtpScheme:
        whole = whole_number_tensors(plan.graph)
        # The HTP takes no operator that has both signed and unsigned activations, and Inlay's own are unsigned.
        given = {name: encoding.as_unsigned() for name, encoding in plan.component.encodings.items()}
        return cls(target, plan.precisions(), plan.ranges, given, plan.exact_ranges, whole, plan.clipped_ranges)

    def forms(self, node: ir.Node, clamp: ir.Node | None, made_in: Mapping[ir.Value, Form]) -> NodeForms:
        precision = self.precisions.get(name_of(node))
        inputs = {index: value for index, value in data_inputs(node) if is_float(value)}
        outputs = {}
        for index, value in enumerate(node.outputs):
            if value.name and is_float(value):
                outputs[index] = (clamp or node).outputs[index]

        if precision is None or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            # It computes in float, but the tensors around it may have come with encodings.
            unrounded = {index: value for index, value in inputs.items() if value not in made_in}
            return NodeForms(self._given_forms(unrounded), self._given_forms(outputs))
        if precision == "fp16":
            inputs |= _typed_settings(node)
            return NodeForms(dict.fromkeys(inputs, "half"), dict.fromkeys(outputs, "half"))
        return self._integer_forms(node, inputs, outputs, ACTIVATION_BITS[precision], made_in)

    def _integer_forms(
        self,
        node: ir.Node,
        inputs: Mapping[int, ir.Value],
        outputs: Mapping[int, ir.Value],
        bits: int,
        made_in: Mapping[ir.Value, Form],
    ) -> NodeForms:
        output_scale = 0.0
        if node.op_type in MULTIPLIES and 0 in outputs:
            product_encoding = self.given.get(name_of(outputs[0])) or self.encoding(outputs[0], bits)
            output_scale = float(product_encoding.scale)

        operand_forms: dict[int, Encoding | QuantizedWeight] = {}
        for index, value in inputs.items():
            if constant(value) is None:
                operand_forms[index] = self._operand_encoding(node, index, bits, made_in.get(value))
            else:
                earlier_scales = [np.asarray(form.scale) for form in operand_forms.values()]
                wide_scales = self.target.has_16_bit_weights
                operand_forms[index] = round_constant(node, index, bits, earlier_scales, output_scale, wide_scales)

        forced = None
        if operand_forms:
            first_form = next(iter(operand_forms.values()))
            forced = self._forced_result(node, first_form, bits)
        result_forms = {}
        for index, value in outputs.items():
            result_forms[index] = self.given.get(name_of(value)) or forced or self.encoding(value, bits)
        return NodeForms(operand_forms, result_forms)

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
            if index > 0 and node.op_type in MULTIPLIES:
                return source
            return Encoding.unsigned(bits, *source.span)
        return self.encoding(value, bits)

    def _forced_result(self, node: ir.Node, first: Encoding | QuantizedWeight, bits: int) -> Encoding | None:
        """The encoding of the node's results, where that of its first operand settles it."""
        if isinstance(first, QuantizedWeight):
            first = Encoding(np.float32(first.scale.max()), first.zero_point.max())
        if node.op_type == "Log" and bits == 16:
            # The HTP's 16-bit Log overflows unless its result has room for the logarithm of every step.
            return Encoding.unsigned(16, math.log(first.scale), math.log(first.scale) + math.log(2**16))
        pads_with_zero = node.op_type == "Pad" and not any(is_float(value) for value in setting_inputs(node))
        if node.op_type in _KEEPS_ENCODING or pads_with_zero:
            return first
        return None

    def encoding(self, value: ir.Value, bits: int) -> Encoding:
        name = name_of(value)
        producer = value.producer()
        if name in self.given and self.given[name].bits == bits:
            return self.given[name]
        if fixed := fixed_encoding(producer, bits):
            return fixed
        if name in self.exact_ranges:
            return Encoding.unsigned(bits, *self.exact_ranges[name])
        span = self.ranges[name]
        if name in self.whole_numbers:
            exact = Encoding.for_whole_numbers(bits, span.low, span.high)
            if exact:
                return exact
        if bits == 16:
            span = with_headroom(span)
        else:
            span = self.clipped_ranges.get(name, span)
        clamp_low, clamp_high = clamp_limits(producer) or (-np.inf, np.inf)
        # The HTP spreads a function's table over its input's range, so a narrower range is also a finer table.
        unsaturated_low, unsaturated_high = unsaturated_range(value)
        low = max(span.low, clamp_low, unsaturated_low)
        high = min(span.high, clamp_high, unsaturated_high)
        return Encoding.unsigned(bits, low, high)

    def _multiplier(self, value: ir.Value) -> Encoding:
        """The encoding of the right side of a product of two activations: the HTP takes only 8 bits, centred."""
        low, high = self.ranges[name_of(value)]
        peak = max(-low, high)
        if peak <= 127 and name_of(value) in self.whole_numbers:
            # A scale of 1 holds them exactly.
            return Encoding.signed(8, 127)
        return Encoding.signed(8, peak)

    def absorbed_clamp(self, node: ir.Node) -> ir.Node | None:
        output = node.outputs[0]
        if node.op_type not in _SATURATE_THEIR_OUTPUT or not is_private(output) or name_of(output) in self.given:
            return None
        (clamp,) = output.consumers()
        limits = clamp_limits(clamp)
        if limits is None or clamp.inputs[0] is not output:
            return None
        precision = self.precisions.get(name_of(node))
        if precision not in ACTIVATION_BITS or self.precisions.get(name_of(clamp)) not in ACTIVATION_BITS:
            return None

        bits = ACTIVATION_BITS[precision]
        clamped = clamp.outputs[0]
        encoding = self.given.get(name_of(clamped)) or self.encoding(clamped, bits)
        low, high = encoding.span
        saturates_at_the_limits = low >= limits[0] - encoding.scale and high <= limits[1] + encoding.scale
        if saturates_at_the_limits and encoding.bits == bits:
            return clamp
        return None


def _typed_settings(node: ir.Node) -> dict[int, ir.Value]:
    """The node's float settings that must have the type of its data, by index."""
    if node.op_type not in _HAS_TYPED_SETTINGS:
        return {}
    settings = {}
    for index, value in enumerate(node.inputs):
        if value and value in setting_inputs(node) and is_float(value):
            settings[index] = value
    return settings
