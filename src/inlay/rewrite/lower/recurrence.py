"""Unroll an RNN, GRU or LSTM into matrix products, one set a time step."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, integers, operand, optional
from inlay.rewrite.editor import Editor, Replacement

MOST_STEPS = 256
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_UNUSUAL = ("clip", "layout", "input_forget", "activation_alpha", "activation_beta")


def lower(node: ir.Node, edit: Editor) -> Replacement:
    steps, batch, _ = dims(operand(node))
    ways, _, hidden = dims(operand(node, 2))
    is_whole = optional(node, 4) is None or integers(optional(node, 4)) == [steps] * batch
    if steps > MOST_STEPS or not is_whole or optional(node, 7) or any(attribute(node, name) for name in _UNUSUAL):
        return None
    sequences, last_states = zip(*(_one_way(node, way, edit) for way in range(ways)), strict=True)
    stacked = [edit.reshape(edit.concat(each, 0), [steps, 1, batch, hidden]) for each in sequences]
    finals = (edit.reshape(edit.concat(each, 0), [ways, batch, hidden]) for each in zip(*last_states, strict=True))
    return [edit.concat(stacked, 1), *finals]


def _one_way(node: ir.Node, way: int, edit: Editor) -> tuple[list[ir.Value], list[ir.Value]]:
    """The output at each time step, and the last hidden and cell states."""
    (steps, batch, width) = dims(operand(node))
    (_, rows, hidden) = dims(operand(node, 2))
    op = edit.op

    def own(index: int, *shape: int) -> ir.Value:
        given = optional(node, index)
        return (
            edit.reshape(edit.slice(given, 0, way, way + 1), shape)
            if given
            else edit.constant(np.zeros(shape, np.float32))
        )

    def affine(weight: ir.Value, bias: ir.Value, x: ir.Value) -> ir.Value:
        return op("Add", op("MatMul", x, weight), bias)

    def gates(value: ir.Value, biases: ir.Value) -> list[Callable[[ir.Value], ir.Value]]:
        sizes = [hidden] * (rows // hidden)
        parts = zip(edit.split(edit.transpose(value, [1, 0]), 1, sizes), edit.split(biases, 0, sizes), strict=True)
        return [functools.partial(affine, weight, bias) for weight, bias in parts]

    count = len(_DEFAULT_ACTIVATIONS[node.op_type])
    names = attribute(node, "activations", _DEFAULT_ACTIVATIONS[node.op_type] * 2)[way * count : (way + 1) * count]
    input_bias, state_bias = edit.split(own(3, 2 * rows), 0, [rows, rows])
    flat = edit.reshape(operand(node), [steps * batch, width])
    driven = [gate(flat) for gate in gates(own(1, rows, width), input_bias)]
    fed_back = gates(own(2, rows, hidden), state_bias)
    state = own(5, batch, hidden)
    cell = own(6, batch, hidden)
    outputs = {}
    for step in range(steps)[:: -1 if way or attribute(node, "direction") == "reverse" else 1]:
        now = [edit.slice(each, 0, step * batch, (step + 1) * batch) for each in driven]
        total = [op("Add", x, gate(state)) for x, gate in zip(now, fed_back, strict=True)]
        if node.op_type == "RNN":
            state = op(names[0], total[0])
        elif node.op_type == "GRU":
            update = op(names[0], total[0])
            reset = op(names[0], total[1])
            if attribute(node, "linear_before_reset", 0):
                recalled = op("Mul", reset, fed_back[2](state))
            else:
                recalled = fed_back[2](op("Mul", reset, state))
            candidate = op(names[1], op("Add", now[2], recalled))
            state = op("Add", candidate, op("Mul", update, op("Sub", state, candidate)))
        else:
            admit, emit, retain = (op(names[0], each) for each in total[:3])
            cell = op("Add", op("Mul", retain, cell), op("Mul", admit, op(names[1], total[3])))
            state = op("Mul", emit, op(names[2], cell))
        outputs[step] = state
    return [outputs[step] for step in range(steps)], [state, cell]
