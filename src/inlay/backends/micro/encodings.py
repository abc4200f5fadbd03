"""Choose the int8 or int16 encoding of every tensor, as TFLite's operators and the microcontrollers' NPUs need them."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.operators import MOVES_DATA, clamped_range, data_inputs, data_tensors
from inlay.graph.quantized import Parameters
from inlay.graph.ranges import Range
from inlay.graph.values import GIVEN_WEIGHT, constant, is_float, name_of, operand, operands, origin, results
from inlay.quantize.encodings import HEADROOM, fixed_encoding
from inlay.quantize.given import implied_encodings

# In TFLite, the operands and the result of each of these have one encoding.
_ONE_ENCODING = MOVES_DATA | {"AveragePool", "Clip", "Concat", "Max", "Min", "Pad", "Relu", "Resize"}
_WITHIN_ONE = Encoding(np.float32(2**-15), np.int16(0))
# Each is a node, and the index of one of its inputs.
Operands = Sequence[tuple[ir.Node, int]]


class NoRangeError(InputError):
    """Neither the model nor any calibration data gives the range of a tensor."""


def as_int8(encoding: Encoding) -> Encoding:
    """The int8 encoding of the same range, which holds the very same numbers if `encoding` has 8 bits."""
    if encoding.bits > 8:
        return spanning(encoding.span)
    zero_point = int(encoding.zero_point)
    if encoding.zero_point.dtype == np.uint8:
        zero_point -= 128
    return Encoding(encoding.scale, np.int8(zero_point))


def as_int16(encoding: Encoding) -> Encoding:
    """The encoding itself if TFLite can hold it as int16, whose zero point is 0, and else one that covers its range."""
    if encoding.zero_point.dtype == np.int16 and encoding.zero_point == 0:
        return encoding
    low, high = encoding.span
    return Encoding.signed(16, max(abs(low), abs(high)))


def spanning(span: Range, bits: int = 8, *, centred: bool = False) -> Encoding:
    """An encoding that covers the range. Its zero point is 0 if it is `centred`, or has 16 bits."""
    peak = max(-span.low, span.high)
    if bits == 16:
        return Encoding.signed(16, HEADROOM * peak)
    if centred:
        return Encoding.signed(8, peak)
    return as_int8(Encoding.unsigned(8, span.low, span.high))


@dataclass(frozen=True)
class Constraints:
    """What a graph's encodings must keep to, beyond what TFLite's own operators ask."""

    # The model came with these encodings.
    given: Mapping[str, Encoding]
    # The result of each of these operators has its operand's encoding.
    tied_operators: frozenset[str]
    # The tensors in each of these lists share one encoding, as the values of one variable do.
    tied_tensors: Sequence[Sequence[ir.Value]]
    # These operands need a zero point of 0.
    centred: Operands
    # These nodes need no encoding, and tie nothing.
    in_float: Collection[ir.Node]


def choose_encodings(
    graph: ir.Graph, ranges: Mapping[str, Range], constraints: Constraints, bits: int
) -> dict[str, Encoding]:
    """An encoding of that width for every float tensor that a node in integers reads or makes."""
    encodings = _fixed_encodings(graph, constraints.given, bits)
    centred = {operand(node, index) for node, index in constraints.centred}
    nodes = [node for node in graph if node not in constraints.in_float]

    for group in _tied_groups(graph, nodes, constraints):
        free = []
        fixed = []
        for value in group:
            encoding = encodings.get(name_of(value))
            if encoding is None:
                free.append(value)
            elif encoding not in fixed:
                fixed.append(encoding)
        if free:
            shared = _shared_encoding(free, fixed, ranges, bits, centred=not centred.isdisjoint(free))
            for value in free:
                encodings[name_of(value)] = shared

    for node in nodes:
        for _, value in data_inputs(node):
            if not is_float(value) or value.name in encodings:
                continue
            array = constant(value)
            if array is not None:
                finite = array[np.isfinite(array)]
                span = Range(float(finite.min(initial=0)), float(finite.max(initial=0)))
                encodings[name_of(value)] = spanning(span, bits, centred=value in centred)
    return encodings


def _shared_encoding(
    free: Sequence[ir.Value], fixed: Sequence[Encoding], ranges: Mapping[str, Range], bits: int, *, centred: bool
) -> Encoding:
    """The encoding for the tensors of a group that are still `free`. Its other tensors have those that are `fixed`."""
    spans = []
    for value in free:
        if value.name in ranges:
            spans.append(_useful_range(value, ranges[name_of(value)]))
    if len(fixed) == 1 and all(_covers(fixed[0], span) for span in spans):
        return fixed[0]

    if not spans:
        spans = [encoding.span for encoding in fixed]
    if not spans:
        producer = free[0].producer()
        if producer is None:
            where = f'input "{free[0].name}"'
        else:
            where = f'the result of node "{origin(producer)}"'
        raise NoRangeError(f"nothing gives the range of {where}.", "add calibration data")
    return spanning(functools.reduce(Range.union, spans), bits, centred=centred)


def centred_copies(centred: Operands, encodings: Mapping[str, Encoding]) -> dict[tuple[str, int], Parameters]:
    """A second encoding for each operand that needs a zero point of 0, and whose own encoding cannot have one."""
    copies = {}
    for node, index in centred:
        own = encodings[name_of(operand(node, index))]
        if own.zero_point != 0:
            copies[name_of(node), index] = spanning(own.span, centred=True).parameters
    return copies


def _fixed_encodings(graph: ir.Graph, given: Mapping[str, Encoding], bits: int) -> dict[str, Encoding]:
    """The encodings that the model or an operator fixes. They pass down first, as moving data never rounds again."""
    at_width = as_int8 if bits == 8 else as_int16
    encodings = {name: at_width(encoding) for name, encoding in given.items()}
    for name, value in graph.initializers.items():
        weight = value.meta.get(GIVEN_WEIGHT)
        if weight is None or weight.axis is not None:
            continue
        if weight.integers.itemsize * 8 == bits and weight.scale > 0:
            encodings[name] = at_width(Encoding(np.float32(weight.scale), weight.zero_point[()]))

    for node in graph:
        if fixed := fixed_encoding(node, 8):
            if bits == 8:
                encodings.setdefault(name_of(node.outputs[0]), as_int8(fixed))
            else:
                encodings.setdefault(name_of(node.outputs[0]), _WITHIN_ONE)
        elif node.op_type in MOVES_DATA and operand(node).name in encodings:
            for value in results(node):
                if is_float(value):
                    encodings.setdefault(name_of(value), encodings[name_of(operand(node))])
    return implied_encodings(graph, encodings)


def _tied_groups(graph: ir.Graph, nodes: Sequence[ir.Node], constraints: Constraints) -> list[list[ir.Value]]:
    """The computed float tensors of these nodes, in groups that must each have one encoding."""
    tensors = [value for value in graph.inputs if not value.uses()]
    for node in nodes:
        tensors += operands(node)
        tensors += results(node)
    group_of = {}
    for value in tensors:
        if is_float(value) and value.const_value is None:
            group_of[value] = [value]

    tying_operators = _ONE_ENCODING | constraints.tied_operators
    for node in nodes:
        if node.op_type in tying_operators:
            _merge_groups(group_of, data_tensors(node))
    for tied in constraints.tied_tensors:
        _merge_groups(group_of, tied)

    # Every member of a group has the very same list.
    distinct = {id(group): group for group in group_of.values()}
    return list(distinct.values())


def _merge_groups(group_of: dict[ir.Value, list[ir.Value]], tied: Iterable[ir.Value]) -> None:
    members = [value for value in tied if value in group_of]
    for value in members[1:]:
        # The smaller group joins the larger, so that a long chain of ties stays cheap.
        smaller, larger = sorted((group_of[value], group_of[members[0]]), key=len)
        if smaller is not larger:
            larger.extend(smaller)
            for member in smaller:
                group_of[member] = larger


def _useful_range(value: ir.Value, seen: Range) -> Range:
    """The range that was seen, less what every reader would clamp or saturate anyway."""
    floor, ceiling = clamped_range(value)
    low = min(max(seen.low, floor), ceiling)
    high = max(min(seen.high, ceiling), floor)
    return Range(low, high)


def _covers(encoding: Encoding, span: Range) -> bool:
    """Whether the encoding holds the range, to within one step."""
    low, high = encoding.span
    step = float(encoding.scale)
    return low - step <= span.low and span.high <= high + step
