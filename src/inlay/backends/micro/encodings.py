"""Choose the int8 or int16 encoding of every tensor, as TFLite's operators and the microcontrollers' NPUs need them."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.encodings import Encoding, Range
from inlay.graph.operators import MOVES_DATA, clamped_range, data_inputs, data_tensors
from inlay.graph.quantized import Parameters
from inlay.graph.values import GIVEN_WEIGHT, constant, is_float, name_of, operand, operands, origin, results
from inlay.quantize.encodings import HEADROOM, fixed_encoding
from inlay.quantize.given import implied_encodings

_ONE_ENCODING = MOVES_DATA | {"AveragePool", "Clip", "Concat", "Max", "Min", "Pad", "Relu", "Resize"}
_WITHIN_ONE = Encoding(np.float32(2**-15), np.int16(0))
Operands = Sequence[tuple[ir.Node, int]]


class NoRangeError(InputError):
    pass


def as_int8(encoding: Encoding) -> Encoding:
    """The int8 encoding of the same range, which holds the very same numbers if `encoding` has 8 bits."""
    if encoding.bits > 8:
        return spanning(encoding.span)
    shift = 128 if encoding.zero_point.dtype == np.uint8 else 0
    return Encoding(encoding.scale, np.int8(int(encoding.zero_point) - shift))


def as_int16(encoding: Encoding) -> Encoding:
    """The encoding itself if TFLite can hold it as int16, whose zero point is 0, and else one that covers its range."""
    if encoding.zero_point.dtype == np.int16 and not encoding.zero_point:
        return encoding
    return Encoding.signed(16, max(map(abs, encoding.span)))


def spanning(span: Range, bits: int = 8, *, centred: bool = False) -> Encoding:
    peak = max(-span.low, span.high)
    if bits == 16:
        return Encoding.signed(16, HEADROOM * peak)
    return Encoding.signed(8, peak) if centred else as_int8(Encoding.unsigned(8, *span))


@dataclass(frozen=True)
class Constraints:
    """What a graph's encodings must keep to, beyond what TFLite's own operators ask."""

    given: Mapping[str, Encoding]
    tied_operators: frozenset[str]  # whose result has its operand's encoding
    tied_tensors: Sequence[Sequence[ir.Value]]  # that share one, as the values of one variable do
    centred: Operands  # that need a zero point of 0
    in_float: Collection[ir.Node]  # the nodes that need none, and tie nothing


def choose_encodings(
    graph: ir.Graph, ranges: Mapping[str, Range], rules: Constraints, bits: int
) -> dict[str, Encoding]:
    """An encoding of that width for every float tensor that a node in integers reads or makes."""
    known = _settled(graph, rules.given, bits)
    centred = {operand(node, index) for node, index in rules.centred}
    nodes = [node for node in graph if node not in rules.in_float]
    for group in _groups(graph, nodes, _ONE_ENCODING | rules.tied_operators, rules.tied_tensors):
        if free := [value for value in group if value.name not in known]:
            settled = list(dict.fromkeys(known[name_of(value)] for value in group if value.name in known))
            spans = [_useful(value, ranges[name_of(value)]) for value in free if value.name in ranges]
            if len(settled) == 1 and all(_covers(settled[0], span) for span in spans):
                encoding = settled[0]
            elif spans := spans or [each.span for each in settled]:
                encoding = spanning(functools.reduce(Range.union, spans), bits, centred=not centred.isdisjoint(free))
            else:
                maker = free[0].producer()
                where = f'the result of node "{origin(maker)}"' if maker else f'input "{free[0].name}"'
                raise NoRangeError(f"nothing gives the range of {where}.", "add calibration data")
            known |= dict.fromkeys(map(name_of, free), encoding)
    for node in nodes:
        for _, value in data_inputs(node):
            if is_float(value) and value.name not in known and (array := constant(value)) is not None:
                finite = array[np.isfinite(array)]
                span = Range(float(finite.min(initial=0)), float(finite.max(initial=0)))
                known[name_of(value)] = spanning(span, bits, centred=value in centred)
    return known


def centred_copies(centre: Operands, encodings: Mapping[str, Encoding]) -> dict[tuple[str, int], Parameters]:
    """A second encoding for each operand that needs a zero point of 0, and whose own encoding cannot have one."""
    copies = {}
    for node, index in centre:
        if (own := encodings[name_of(operand(node, index))]).zero_point:
            copies[name_of(node), index] = spanning(own.span, centred=True).parameters
    return copies


def _settled(graph: ir.Graph, given: Mapping[str, Encoding], bits: int) -> dict[str, Encoding]:
    """The encodings that the model or an operator fixes. They pass down first, as moving data never rounds again."""
    held = as_int8 if bits == 8 else as_int16
    known = {name: held(encoding) for name, encoding in given.items()}
    for name, value in graph.initializers.items():
        weight = value.meta.get(GIVEN_WEIGHT)
        if weight is not None and weight.axis is None and weight.integers.itemsize * 8 == bits and weight.scale > 0:
            known[name] = held(Encoding(np.float32(weight.scale), weight.zero_point[()]))
    for node in graph:
        if fixed := fixed_encoding(node, 8):
            known.setdefault(name_of(node.outputs[0]), as_int8(fixed) if bits == 8 else _WITHIN_ONE)
        elif node.op_type in MOVES_DATA and operand(node).name in known:
            for value in filter(is_float, results(node)):
                known.setdefault(name_of(value), known[name_of(operand(node))])
    return implied_encodings(graph, known)


def _groups(
    graph: ir.Graph, nodes: Sequence[ir.Node], tying: Collection[str], tied_tensors: Iterable[Sequence[ir.Value]]
) -> list[list[ir.Value]]:
    """The computed float tensors of these nodes, with those that must have one encoding together."""
    unread = (value for value in graph.inputs if not value.uses())
    tensors = (*unread, *(value for node in nodes for value in (*operands(node), *results(node))))
    groups = {value: [value] for value in tensors if is_float(value) and value.const_value is None}
    for together in (*(data_tensors(node) for node in nodes if node.op_type in tying), *tied_tensors):
        tied = [value for value in together if value in groups]
        for value in tied[1:]:
            smaller, larger = sorted((groups[value], groups[tied[0]]), key=len)
            if smaller is not larger:
                larger.extend(smaller)
                groups.update(dict.fromkeys(smaller, larger))
    return list({id(group): group for group in groups.values()}.values())


def _useful(value: ir.Value, seen: Range) -> Range:
    """The range that was seen, less what every reader would clamp or saturate anyway."""
    low, high = clamped_range(value)
    return Range(min(max(seen.low, low), high), max(min(seen.high, high), low))


def _covers(encoding: Encoding, span: Range) -> bool:
    (low, high) = encoding.span
    step = float(encoding.scale)
    return low - step <= span.low and span.high <= high + step
