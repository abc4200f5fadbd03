"""STFT becomes a matrix product: the frames, times the window's Fourier basis."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import dims, operand, optional, rank, scalar
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    signal = operand(node)
    step = scalar(node.inputs[1])
    window = optional(node, 2)
    length: float | None
    if window is not None:
        length = dims(window)[0]
    else:
        length = scalar(optional(node, 3))
    is_complex = rank(signal) == 3 and dims(signal)[2] != 1
    if step is None or length is None or is_complex:
        return None
    step = int(step)
    length = int(length)
    _, frame_count, bins, _ = dims(node.outputs[0])

    basis = edit.constant(_fourier_basis(length, bins))
    if window is not None:
        basis = edit.op("Mul", basis, edit.reshape(window, [length, 1]))
    frames = _frames(signal, frame_count, length, step, edit)
    return edit.reshape(edit.op("MatMul", frames, basis), dims(node.outputs[0]))


def _fourier_basis(length: int, bins: int) -> Floats:
    """A matrix with a row for each sample of a frame, and a real and an imaginary column for each bin."""
    angles = -2 * np.pi / length * np.outer(np.arange(length), np.arange(bins))
    basis = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    return basis.reshape(length, -1).astype(np.float32)


def _frames(signal: ir.Value, frame_count: int, length: int, step: int, edit: Editor) -> ir.Value:
    """The signal as [batch, frames, length]. It is cut into rows of one step, and a frame is a few rows joined."""
    batch, samples = dims(signal)[:2]
    rows_per_frame = math.ceil(length / step)
    row_count = frame_count + rows_per_frame - 1
    needed = row_count * step

    flat = edit.reshape(signal, [batch, samples])
    if needed > samples:
        flat = edit.concat([flat, np.zeros((batch, needed - samples), np.float32)], 1)
    rows = edit.reshape(edit.slice(flat, 1, 0, needed), [batch, row_count, step])
    shifted = [edit.slice(rows, 1, first, first + frame_count) for first in range(rows_per_frame)]
    return edit.slice(edit.concat(shifted, 2), 2, 0, length)
