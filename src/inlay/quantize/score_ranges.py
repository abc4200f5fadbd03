"""Give a model's scores, and the logits behind them, room for the whole Sigmoid.

Calibration may never see a high score, as with photos that have no object in them. A range that ends where those logits
do would cap every real score at 0.5 or less.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.infer import permutation
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, RESHAPES, has_static_shapes, silu_input, slice_spans
from inlay.graph.parts import parts_of
from inlay.graph.ranges import Range
from inlay.graph.values import axis_of, constant, dims, is_float, is_static, name_of, operand, operands, origin, results

_LARGEST_LOGIT = 7.0  # Its score is 0.999.
# Detectors are trained to give the background a logit below this. No other result lies so far to one side of 0.
_BACKGROUND_LOGIT = -4.0
# A larger constant is a mask, and would take all the bits of what it is added to.
_LARGEST_BIAS = 20.0
# A constant that a score is multiplied by may be larger, such as the size of a photo.
_LARGEST_FACTOR = 1e4
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_REARRANGES = MOVES_DATA | {"Concat", "Resize"}


def make_room_for_scores(graph: ir.Graph, operators: Mapping[str, str], ranges: dict[str, Range]) -> None:
    """Widen the ranges in place. `operators` are those of the user's nodes, by name."""
    _widen_around_sigmoids(graph, operators, ranges)
    _widen_output_logits(graph, ranges)


def _widen_around_sigmoids(graph: ir.Graph, operators: Mapping[str, str], ranges: dict[str, Range]) -> None:
    """A Sigmoid that a further layer reads is a gate, whose samples say enough. Any other gives scores."""
    feeds_a_layer = _nodes_before_a_layer(graph)
    # These bounds hold for any input. They are those of the scores, and of what is made of them.
    bounds: dict[ir.Value, Range] = {}
    for node in graph:
        if node in feeds_a_layer or silu_input(node):
            continue
        if node.op_type == "Sigmoid":
            _widen_logits(operand(node), _LARGEST_LOGIT, ranges)
            bounds[node.outputs[0]] = Range(0, 1)
        elif node.op_type == "Tanh" and operators.get(origin(node)) == "Sigmoid":
            # A repair writes a Sigmoid as a Tanh of half the logit.
            _widen_logits(operand(node), _LARGEST_LOGIT / 2, ranges)
            bounds[node.outputs[0]] = Range(-1, 1)
        elif span := _bounds_of_result(node, bounds):
            for value in results(node):
                if is_float(value):
                    bounds[value] = span
    for value, span in bounds.items():
        _widen(value, span, ranges)


def _widen_logits(logits: ir.Value, largest: float, ranges: dict[str, Range]) -> None:
    if is_static(logits):
        _widen_backwards(logits, _everywhere(logits), Range(-largest, largest), ranges)


def _widen_output_logits(graph: ir.Graph, ranges: dict[str, Range]) -> None:
    """The application may take the Sigmoid itself, so an output that looks like a detector's logits gets room too."""
    for output in graph.outputs:
        if not is_static(output):
            continue
        parts = parts_of(output) or {output: _everywhere(output)}
        for part, where in parts.items():
            low, high = ranges.get(name_of(part), (0, 0))
            is_mostly_background = low < _BACKGROUND_LOGIT and high < -low / 2
            if is_mostly_background and _is_a_layers_result(part):
                _widen_backwards(output, where, Range(0, min(-low, _LARGEST_LOGIT)), ranges)


def _nodes_before_a_layer(graph: ir.Graph) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in reversed(graph):
        for value in results(node):
            for reader in value.consumers():
                if reader.op_type in MULTIPLIES or reader in found:
                    found.add(node)
    return found


def _bounds_of_result(node: ir.Node, bounds: Mapping[ir.Value, Range]) -> Range | None:
    """For a node that rearranges scores, or combines them with each other or with a constant."""
    known = [bounds[value] for value in operands(node) if value in bounds]
    if not known:
        return None
    if node.op_type in _REARRANGES:
        return functools.reduce(Range.union, known)
    if node.op_type not in _ARITHMETIC:
        return None
    sides = []
    for value in operands(node):
        if value in bounds:
            sides.append(bounds[value])
            continue
        array = constant(value)
        if array is not None and array.size and np.abs(array).max() < _LARGEST_FACTOR:
            sides.append(Range(float(array.min()), float(array.max())))
        else:
            return None
    combine = _ARITHMETIC[node.op_type]
    corners = [combine(left, right) for left, right in itertools.product(*sides)]
    return Range(min(corners), max(corners))


def _is_a_layers_result(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return False
    if node.op_type in _REARRANGES:
        return _is_a_layers_result(operand(node))
    if node.op_type == "Add":
        computed = [term for term in operands(node) if term.const_value is None]
        return len(computed) == 1 and _is_a_layers_result(computed[0])
    return node.op_type in MULTIPLIES


def _widen_backwards(value: ir.Value, where: Array, wanted: Range, ranges: dict[str, Range]) -> None:
    """`where` marks the logits in the tensor, so that the boxes that are joined to them keep their own ranges."""
    if not where.any():
        return
    _widen(value, wanted, ranges)
    node = value.producer()
    if node is None or not has_static_shapes(node):
        return
    if node.op_type in _REARRANGES:
        for source, places in _sources(node, value, where):
            _widen_backwards(source, places, wanted, ranges)
    elif undone := _before_a_constant(node, wanted):
        source, span = undone
        if dims(source) != dims(value):
            where = _everywhere(source)
        _widen_backwards(source, where, span, ranges)


def _sources(node: ir.Node, value: ir.Value, where: Array) -> Iterator[tuple[ir.Value, Array]]:
    """The operands of a node that only rearranges data, each with the places that end up `where` in its result."""
    source = operand(node)
    if node.op_type in RESHAPES:
        yield source, where.reshape(dims(source))
    elif node.op_type == "Transpose":
        yield source, where.transpose(np.argsort(permutation(node)))
    elif node.op_type == "Concat":
        axis = axis_of(node, 0)
        ends = np.cumsum([dims(joined)[axis] for joined in operands(node)])
        yield from zip(operands(node), np.split(where, ends[:-1], axis), strict=True)
    elif (spans := _spans_taken(node, value)) is not None:
        taken = [spans.get(axis, range(size)) for axis, size in enumerate(dims(source))]
        places = np.zeros(dims(source), bool)
        places[np.ix_(*taken)] = where
        yield source, places
    else:
        yield source, _everywhere(source)


def _spans_taken(node: ir.Node, value: ir.Value) -> dict[int, range] | None:
    if node.op_type == "Slice":
        return slice_spans(node)
    if node.op_type == "Split":
        axis = axis_of(node, 0)
        start = sum(dims(earlier)[axis] for earlier in node.outputs[: value.index()])
        return {axis: range(start, start + dims(value)[axis])}
    return None


def _before_a_constant(node: ir.Node, wanted: Range) -> tuple[ir.Value, Range] | None:
    """What a bias or a temperature is applied to, and the range that it needs for the result to have the `wanted`."""
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    source = operand(node)
    array = constant(operand(node, 1))
    if array is None and node.op_type in ("Add", "Mul"):
        source = operand(node, 1)
        array = constant(operand(node))
    if array is None or not array.size:
        return None

    if node.op_type in ("Add", "Sub"):
        bias = array
        if node.op_type == "Sub":
            bias = -array
        if np.abs(bias).max() > _LARGEST_BIAS:
            return None
        return source, Range(wanted.low - float(bias.max()), wanted.high - float(bias.min()))

    if array.size > 1 or array.item() <= 0:
        return None
    factor = array.item()
    if node.op_type == "Div":
        factor = 1 / factor
    return source, Range(wanted.low / factor, wanted.high / factor)


def _widen(value: ir.Value, wanted: Range, ranges: dict[str, Range]) -> None:
    if value.name in ranges:
        ranges[name_of(value)] = ranges[name_of(value)].union(wanted)


def _everywhere(value: ir.Value) -> Array:
    return np.ones(dims(value), bool)
