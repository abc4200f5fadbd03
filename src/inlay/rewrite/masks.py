"""Tame attention masks. Exporters mask with the float minimum, which leaves the scores beside it no bits at all."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.extract import ancestors
from inlay.graph.operators import MOVES_DATA, computed_inputs, data_inputs, has_static_shapes
from inlay.graph.values import (
    axis_of,
    both_ways,
    constant,
    is_float,
    is_static,
    is_used,
    made_by,
    name_of,
    operand,
    operands,
    optional,
    rank,
    results,
    scalar,
    weights,
)
from inlay.rewrite.editor import Editor, Replacement, apply
from inlay.rewrite.patterns import free_weight

# This is deep enough for any scores, and within fp16. Quantization then makes it only as deep as the scores are wide.
TAME_DEPTH = 1e4
LEAST_MASK_DEPTH = 0.99 * TAME_DEPTH
# A constant this large swallows the score that it is added to, so a row with no open position comes out uniform.
_SWALLOWS = 1e8
_CARRY_MASKS = MOVES_DATA | {"Add", "Sub", "Where", "Min", "Max", "Clip", "Concat", "Cast"}
_CARRY_SWITCHES = _CARRY_MASKS | {"Mul", "Neg"}


@dataclass(frozen=True)
class Mask:
    """A constant that masks attention scores. It is input number `index` of `node`."""

    node: ir.Node
    index: int
    # Every tensor on the way to a Softmax has here the factor by which the constant has been multiplied so far.
    gains: dict[ir.Value, float]
    # This says whether the constant was so large that it swallowed the scores.
    swallows: bool
    # The pattern is 1 or -1 where the constant masks, and 0 where it holds a real value.
    pattern: Floats

    @property
    def switches(self) -> list[ir.Value]:
        """The float tensors that turn the mask on and off."""
        if self.node.op_type != "Mul":
            return []
        switch = operand(self.node, 1 - self.index)
        tensors = [switch]
        for node in ancestors([switch]):
            tensors += operands(node)
        return [value for value in tensors if is_float(value) and value.const_value is None]

    def tame(self) -> None:
        self.set_depth(TAME_DEPTH / min(self.gains.values()))

    def set_depth(self, depth: float) -> None:
        old = operand(self.node, self.index)
        array = np.where(self.pattern != 0, self.pattern * np.float32(depth), weights(old))
        edit = Editor(self.node)
        new = edit.constant(np.asarray(array, np.float32))
        self.node.replace_input_with(self.index, new)
        if not is_used(old):
            edit.graph.initializers.pop(name_of(old), None)


def tame_masks(graph: ir.Graph) -> list[Mask]:
    """Give every mask a finite depth that fp16 can hold, and return the masks."""
    infinite: set[ir.Value] = set()
    for mask in _find_masks(graph):
        if np.isinf(weights(mask.node.inputs[mask.index])).any():
            infinite.update(mask.gains)
    for node in list(graph):
        if node.op_type == "Where" and has_static_shapes(node):
            apply(functools.partial(_without_nan_guard, infinite=infinite), node)

    # Taking the guards out has changed the graph, so the masks are looked for again.
    masks = _find_masks(graph)
    for mask in masks:
        mask.tame()
    return masks


def remaining_masks(masks: Sequence[Mask]) -> list[Mask]:
    """The masks without the tensors that a later rewrite has removed, and without those that it left no softmax."""
    remaining = []
    for mask in masks:
        gains = {value: gain for value, gain in mask.gains.items() if value.graph is not None}
        if gains:
            remaining.append(replace(mask, gains=gains))
    return remaining


def _find_masks(graph: ir.Graph) -> list[Mask]:
    masks = []
    for node in graph:
        if node.op_type not in ("Add", "Sub", "Mul", "Where"):
            continue
        for index, _ in data_inputs(node):
            mask = _as_mask(node, index)
            if mask is not None:
                masks.append(mask)
    return masks


def _as_mask(node: ir.Node, index: int) -> Mask | None:
    array = free_weight(node.inputs[index])
    if array is None or not array.size:
        return None
    depth = max(-array.min(), array.max())
    if depth < LEAST_MASK_DEPTH:
        return None
    if node.op_type == "Mul" and not _is_switch(operand(node, 1 - index)):
        return None
    gains = _gains_to_softmax(node.outputs[0])
    if gains is None:
        return None
    is_masked = np.abs(array) >= LEAST_MASK_DEPTH
    pattern = np.asarray(np.sign(array) * is_masked, np.float32)
    return Mask(node, index, gains, bool(depth > _SWALLOWS), pattern)


def _is_switch(value: ir.Value) -> bool:
    """Whether the tensor comes straight from the model's inputs, or from integers, with no layer between."""
    node = value.producer()
    if node is None or not is_float(value):
        return True
    return node.op_type in _CARRY_SWITCHES and all(map(_is_switch, computed_inputs(node)))


def _gains_to_softmax(start: ir.Value) -> dict[ir.Value, float] | None:
    """Each tensor from `start` to a Softmax, with the mask's factor there. None if any use leads elsewhere."""
    gains = {start: 1.0}
    waiting = [start]
    reaches_softmax = False
    while waiting:
        value = waiting.pop()
        if value.is_graph_output() or not is_static(value):
            return None
        for reader, index in value.uses():
            if reader.op_type == "Softmax":
                reaches_softmax = True
                continue
            # A comparison with zero has the same answer at any depth.
            if reader.op_type == "Equal" and scalar(optional(reader, 1 - index)) == 0:
                continue
            gain = _gain_after(reader, index, gains[value])
            if gain is None:
                return None
            for result in results(reader):
                if is_float(result) and result not in gains:
                    gains[result] = gain
                    waiting.append(result)
    if not reaches_softmax:
        return None
    return gains


def _gain_after(reader: ir.Node, index: int, gain: float) -> float | None:
    """The mask's factor after a node that reads it at this index. None if that node does not pass a mask on."""
    if reader.op_type in _CARRY_MASKS:
        return gain
    if reader.op_type == "Mul":
        other = operand(reader, 1 - index)
        factor = scalar(other)
        if factor is not None and 0 < factor <= 1:
            return gain * factor
        if _is_switch(other):
            return gain
    if reader.op_type == "Div" and index == 0:
        divisor = scalar(optional(reader, 1))
        if divisor is not None and divisor >= 1:
            return gain / divisor
    return None


def _without_nan_guard(node: ir.Node, edit: Editor, infinite: set[ir.Value]) -> Replacement:
    """Replace Where(IsNaN(probabilities), 0, probabilities). `infinite` are the tensors that hold an infinite mask.

    PyTorch uses it to zero the NaN that a row of minus infinities gives. A finite mask gives no NaN, so such a row
    must be found from the mask itself.
    """
    test = made_by(node.inputs[0], "IsNaN")
    probabilities = operand(node, 2)
    softmax = made_by(probabilities, "Softmax")
    if test is None or softmax is None or operand(test) is not probabilities or scalar(node.inputs[1]) != 0:
        return None
    scores = operand(softmax)
    if scores not in infinite:
        return probabilities
    if axis_of(softmax, -1) != rank(probabilities) - 1:
        return None

    for mask, _ in both_ways(made_by(scores, "Add")):
        choice = made_by(mask, "Where")
        if choice is not None and mask in infinite and scalar(choice.inputs[1]) == 0:
            is_open = edit.op("Where", choice.inputs[0], 1.0, 0.0)
            row_is_open = edit.op("ReduceMax", is_open, [-1])
            return edit.op("Mul", probabilities, row_is_open)
        array = constant(mask)
        if array is not None and np.isinf(array).any():
            open_rows = np.isfinite(array).any(axis=-1, keepdims=True)
            return edit.op("Mul", probabilities, open_rows.astype(np.float32))
    return None
