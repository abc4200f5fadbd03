"""Unroll an RNN, GRU or LSTM into matrix products, one set a time step."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, integers, operand, optional
from inlay.rewrite.editor import Editor, Replacement

MOST_STEPS = 256
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_UNUSUAL = ("clip", "layout", "input_forget", "activation_alpha", "activation_beta")

# These are the indices of the operators' inputs after the first.
_INPUT_WEIGHTS = 1
_STATE_WEIGHTS = 2
_BIASES = 3
_LENGTHS = 4
_INITIAL_STATE = 5
_INITIAL_CELL = 6
_PEEPHOLES = 7


class _Gate(NamedTuple):
    weight: ir.Value
    bias: ir.Value

    def project(self, x: ir.Value, edit: Editor) -> ir.Value:
        return edit.op("Add", edit.op("MatMul", x, self.weight), self.bias)


def lower(node: ir.Node, edit: Editor) -> Replacement:
    steps, batch, _ = dims(operand(node))
    directions, _, hidden = dims(operand(node, _STATE_WEIGHTS))
    lengths = optional(node, _LENGTHS)
    if steps > MOST_STEPS or (lengths is not None and integers(lengths) != [steps] * batch):
        return None
    if optional(node, _PEEPHOLES) is not None or any(attribute(node, name) for name in _UNUSUAL):
        return None

    sequences = []
    last_states = []
    last_cells = []
    for direction in range(directions):
        sequence, state, cell = _unroll(node, direction, edit)
        sequences.append(sequence)
        last_states.append(state)
        last_cells.append(cell)

    stacked = [edit.reshape(edit.concat(sequence, 0), [steps, 1, batch, hidden]) for sequence in sequences]
    output = edit.concat(stacked, 1)
    last_state = edit.reshape(edit.concat(last_states, 0), [directions, batch, hidden])
    last_cell = edit.reshape(edit.concat(last_cells, 0), [directions, batch, hidden])
    return [output, last_state, last_cell]


def _unroll(node: ir.Node, direction: int, edit: Editor) -> tuple[list[ir.Value], ir.Value, ir.Value]:
    """For one direction: the hidden state at each time step, the last hidden state, and the last cell state."""
    steps, batch, width = dims(operand(node))
    _, rows, hidden = dims(operand(node, _STATE_WEIGHTS))
    activations = _activations(node, direction)

    biases = _input_for_direction(node, _BIASES, direction, [2 * rows], edit)
    input_bias, state_bias = edit.split(biases, 0, [rows, rows])

    # The inputs of all time steps are projected at once.
    all_inputs = edit.reshape(operand(node), [steps * batch, width])
    input_weights = _input_for_direction(node, _INPUT_WEIGHTS, direction, [rows, width], edit)
    projections = [gate.project(all_inputs, edit) for gate in _gates(input_weights, input_bias, hidden, edit)]

    state_weights = _input_for_direction(node, _STATE_WEIGHTS, direction, [rows, hidden], edit)
    state_gates = _gates(state_weights, state_bias, hidden, edit)
    state = _input_for_direction(node, _INITIAL_STATE, direction, [batch, hidden], edit)
    cell = _input_for_direction(node, _INITIAL_CELL, direction, [batch, hidden], edit)

    order = list(range(steps))
    if direction == 1 or attribute(node, "direction") == "reverse":
        order.reverse()
    states = {}
    for step in order:
        from_input = [edit.slice(projection, 0, step * batch, (step + 1) * batch) for projection in projections]
        sums = []
        for x, gate in zip(from_input, state_gates, strict=True):
            sums.append(edit.op("Add", x, gate.project(state, edit)))

        if node.op_type == "RNN":
            state = edit.op(activations[0], sums[0])
        elif node.op_type == "GRU":
            update = edit.op(activations[0], sums[0])
            reset = edit.op(activations[0], sums[1])
            if attribute(node, "linear_before_reset", 0):
                from_state = edit.op("Mul", reset, state_gates[2].project(state, edit))
            else:
                from_state = state_gates[2].project(edit.op("Mul", reset, state), edit)
            candidate = edit.op(activations[1], edit.op("Add", from_input[2], from_state))
            kept = edit.op("Mul", update, edit.op("Sub", state, candidate))
            state = edit.op("Add", candidate, kept)
        else:
            state, cell = _lstm_step(sums, cell, activations, edit)
        states[step] = state
    return [states[step] for step in range(steps)], state, cell


def _lstm_step(sums: list[ir.Value], cell: ir.Value, activations: list[str], edit: Editor) -> tuple[ir.Value, ir.Value]:
    """The next hidden state and cell state, from what each gate has summed."""
    input_gate = edit.op(activations[0], sums[0])
    output_gate = edit.op(activations[0], sums[1])
    forget_gate = edit.op(activations[0], sums[2])
    kept = edit.op("Mul", forget_gate, cell)
    candidate = edit.op(activations[1], sums[3])
    cell = edit.op("Add", kept, edit.op("Mul", input_gate, candidate))
    state = edit.op("Mul", output_gate, edit.op(activations[2], cell))
    return state, cell


def _activations(node: ir.Node, direction: int) -> list[str]:
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    of_both_directions = attribute(node, "activations", defaults * 2)
    start = direction * len(defaults)
    return list(of_both_directions[start : start + len(defaults)])


def _input_for_direction(node: ir.Node, index: int, direction: int, shape: list[int], edit: Editor) -> ir.Value:
    """One direction's part of an input, or zeros if the node leaves that input out."""
    given = optional(node, index)
    if given is None:
        return edit.constant(np.zeros(shape, np.float32))
    return edit.reshape(edit.slice(given, 0, direction, direction + 1), shape)


def _gates(weights: ir.Value, biases: ir.Value, hidden: int, edit: Editor) -> list[_Gate]:
    """Split weights and biases that hold all the gates, one after another."""
    gate_count = dims(weights)[0] // hidden
    sizes = [hidden] * gate_count
    gate_weights = edit.split(edit.transpose(weights, [1, 0]), 1, sizes)
    gate_biases = edit.split(biases, 0, sizes)
    return [_Gate(weight, bias) for weight, bias in zip(gate_weights, gate_biases, strict=True)]
