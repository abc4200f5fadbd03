"""Any MaxPool becomes, along each axis in turn, the maximum of one gather for each tap."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import has_used_outputs, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if has_used_outputs(node, 1):
        return None
    value = operand(node)
    for axis, window in enumerate(windows(node), start=2):
        positions = window.tap_positions()
        is_inside = (positions >= 0) & (positions < window.size)
        every_window_reads_input = is_inside.any(axis=1).all()
        if not every_window_reads_input:
            return None

        # A tap in the padding reads another of its window's taps instead, which leaves the maximum as it is.
        first_tap_inside = is_inside.argmax(axis=1, keepdims=True)
        substitutes = np.take_along_axis(positions, first_tap_inside, axis=1)
        positions = np.where(is_inside, positions, substitutes)

        taps = [edit.take(value, axis, indices) for indices in positions.T]
        value = taps[0]
        for tap in taps[1:]:
            value = edit.op("Max", value, tap)
    return value
