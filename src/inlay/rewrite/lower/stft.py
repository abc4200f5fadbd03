"""STFT becomes a matrix product: the frames, times the window's Fourier basis."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import dims, operand, optional, rank, scalar
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    signal = operand(node)
    step = scalar(node.inputs[1])
    window = optional(node, 2)
    length = dims(window)[0] if window else scalar(optional(node, 3))
    if step is None or length is None or (rank(signal) == 3 and dims(signal)[2] != 1):
        return None
    batch, frames, bins, _ = dims(node.outputs[0])
    step = int(step)
    length = int(length)
    angles = -2 * np.pi / length * np.outer(np.arange(length), np.arange(bins))
    basis = edit.constant(np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(length, -1).astype(np.float32))
    if window:
        basis = edit.op("Mul", basis, edit.reshape(window, [length, 1]))
    # Cut into rows of one step, a frame is a few rows side by side.
    rows_a_frame = -(-length // step)
    needed = (frames + rows_a_frame - 1) * step
    flat = edit.reshape(signal, dims(signal)[:2])
    missing = [np.zeros((batch, needed - dims(flat)[1]), np.float32)] if needed > dims(flat)[1] else []
    rows = edit.reshape(edit.slice(edit.concat([flat, *missing], 1), 1, 0, needed), [batch, needed // step, step])
    framed = edit.concat([edit.slice(rows, 1, first, first + frames) for first in range(rows_a_frame)], 2)
    return edit.reshape(edit.op("MatMul", edit.slice(framed, 2, 0, length), basis), dims(node.outputs[0]))
