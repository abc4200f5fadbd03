"""Any MaxPool becomes, along each axis in turn, the maximum of one gather for each tap."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import is_used, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if any(map(is_used, node.outputs[1:])):
        return None
    value = operand(node)
    for axis, window in enumerate(windows(node), start=2):
        places = np.arange(window.output)[:, None] * window.stride + np.arange(window.kernel) * window.dilation
        places -= window.before
        inside = (places >= 0) & (places < window.size)
        if not inside.any(axis=1).all():
            return None
        # A tap in the padding reads another of its window's taps instead, which leaves the maximum as it is.
        places = np.where(inside, places, np.take_along_axis(places, inside.argmax(axis=1)[:, None], axis=1))
        value, *others = [edit.take(value, axis, tap) for tap in places.T]
        for other in others:
            value = edit.op("Max", value, other)
    return value
