"""Tame attention masks. Exporters mask with the float minimum, which leaves the scores beside it no bits at all."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.extract import ancestors
from inlay.graph.operators import MOVES_DATA, data_inputs, has_static_shapes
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

# Deep enough for any scores, and within fp16. Quantization then makes it only as deep as the scores are wide.
TAME_DEPTH = 1e4
# A constant this large swallows the score that it is added to, so a row with no open position comes out uniform.
_SWALLOWS = 1e8
_CARRY_MASKS = MOVES_DATA | {"Add", "Sub", "Where", "Min", "Max", "Clip", "Concat", "Cast"}


@dataclass(frozen=True)
class Mask:
    node: ir.Node  # reads the constant
    index: int
    gains: dict[ir.Value, float]  # every tensor on the way to a Softmax, and the factor that the constant has there
    swallows: bool
    pattern: Floats  # 1 or -1 where the constant masks, and 0 where it holds a real value

    @property
    def switches(self) -> list[ir.Value]:
        """The float tensors that turn the mask on and off."""
        if self.node.op_type != "Mul":
            return []
        switch = operand(self.node, 1 - self.index)
        tensors = (switch, *(value for node in ancestors([switch]) for value in operands(node)))
        return [value for value in tensors if is_float(value) and value.const_value is None]

    def tame(self) -> None:
        self.set_depth(TAME_DEPTH / min(self.gains.values()))

    def set_depth(self, depth: float) -> None:
        array = np.where(self.pattern != 0, self.pattern * np.float32(depth), weights(self.node.inputs[self.index]))
        edit = Editor(self.node)
        earlier = operand(self.node, self.index)
        self.node.replace_input_with(self.index, edit.constant(np.asarray(array, np.float32)))
        if not is_used(earlier):
            edit.graph.initializers.pop(name_of(earlier), None)


def tame_masks(graph: ir.Graph) -> list[Mask]:
    found = {node: _masks_read_by(node) for node in graph}
    infinite = {
        value
        for masks in found.values()
        for mask in masks
        if np.isinf(weights(mask.node.inputs[mask.index])).any()
        for value in mask.gains
    }
    for node in list(graph):
        if node.op_type == "Where" and has_static_shapes(node):
            apply(lambda node, edit: _without_nan_guard(node, edit, infinite), node)
    masks = [mask for node in graph for mask in _masks_read_by(node)]
    for mask in masks:
        mask.tame()
    return masks


def _masks_read_by(node: ir.Node) -> list[Mask]:
    masks = []
    for index, value in data_inputs(node) if node.op_type in ("Add", "Sub", "Mul", "Where") else ():
        array = free_weight(value)
        if array is None or not array.size or max(-array.min(), array.max()) < 0.99 * TAME_DEPTH:
            continue
        deep = np.abs(array) >= 0.99 * TAME_DEPTH
        if (node.op_type != "Mul" or _is_switch(operand(node, 1 - index))) and (
            gains := _way_to_softmax(node.outputs[0])
        ):
            pattern = np.asarray(np.sign(array) * deep, np.float32)
            masks.append(Mask(node, index, gains, bool(np.abs(array).max() > _SWALLOWS), pattern))
    return masks


def _is_switch(value: ir.Value) -> bool:
    """Whether the tensor comes straight from the model's inputs, or from integers, with no layer between."""
    node = value.producer()
    if node is None or not is_float(value):
        return True
    sources = (each for _, each in data_inputs(node) if each.const_value is None)
    return node.op_type in _CARRY_MASKS | {"Mul", "Neg"} and all(map(_is_switch, sources))


def _way_to_softmax(start: ir.Value) -> dict[ir.Value, float] | None:
    """Each tensor from `start` to a Softmax, with the mask's factor there. None if any use leads elsewhere."""
    gains = {start: 1.0}
    waiting = [start]
    arrives = False
    while waiting:
        value = waiting.pop()
        if value.is_graph_output() or not is_static(value):
            return None
        for node, index in value.uses():
            other = scalar(optional(node, 1 - index)) if index < 2 else None
            arrives |= node.op_type == "Softmax"
            if node.op_type == "Softmax" or (node.op_type == "Equal" and other == 0):
                continue
            if node.op_type == "Mul" and other is not None and 0 < other <= 1:
                gain = gains[value] * other
            elif node.op_type == "Div" and not index and other is not None and other >= 1:
                gain = gains[value] / other
            elif node.op_type in _CARRY_MASKS or (node.op_type == "Mul" and _is_switch(operand(node, 1 - index))):
                gain = gains[value]
            else:
                return None
            for result in filter(is_float, results(node)):
                if result not in gains:
                    gains[result] = gain
                    waiting.append(result)
    return gains if arrives else None


def _without_nan_guard(node: ir.Node, edit: Editor, infinite: set[ir.Value]) -> Replacement:
    """PyTorch zeroes the NaN that a row of minus infinities gives. A finite mask must show the row itself."""
    test = made_by(node.inputs[0], "IsNaN")
    probabilities = operand(node, 2)
    softmax = made_by(probabilities, "Softmax")
    if not test or not softmax or operand(test) is not probabilities or scalar(node.inputs[1]) != 0:
        return None
    if operand(softmax) not in infinite:
        return probabilities
    for mask, _ in both_ways(made_by(operand(softmax), "Add")):
        choice = made_by(mask, "Where")
        if (
            choice
            and mask in infinite
            and scalar(choice.inputs[1]) == 0
            and axis_of(softmax, -1) == rank(probabilities) - 1
        ):
            return edit.op(
                "Mul", probabilities, edit.op("ReduceMax", edit.op("Where", choice.inputs[0], 1.0, 0.0), [-1])
            )
        if (
            (array := constant(mask)) is not None
            and np.isinf(array).any()
            and axis_of(softmax, -1) == rank(probabilities) - 1
        ):
            return edit.op("Mul", probabilities, np.isfinite(array).any(axis=-1, keepdims=True).astype(np.float32))
    return None
