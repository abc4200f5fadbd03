"""Mend the nodes that break the standard in ways that ONNX Runtime lets pass. Shape inference would refuse them."""

import onnx_ir as ir

from inlay.graph.operators import is_standard
from inlay.graph.values import attributes, known_sizes, optional
from inlay.rewrite.editor import Editor, Operand, Replacement, apply

# The inputs at these indices must be scalars, and ONNX Runtime takes a vector of one element too.
_SCALARS = {
    "BlackmanWindow": (0,),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "Range": (0, 1, 2),
    "STFT": (1, 3),
}


def conform(node: ir.Node) -> bool:
    """Returns whether the node has been replaced."""
    return is_standard(node) and node.op_type in _SCALARS and apply(_conforming, node) is not None


def _conforming(node: ir.Node, edit: Editor) -> Replacement:
    mended: dict[int, ir.Value] = {}
    for index in _SCALARS[node.op_type]:
        value = optional(node, index)
        if value is not None and known_sizes(value) == [1]:
            mended[index] = edit.op("Squeeze", value)
    signal = optional(node, 0)
    # PyTorch exports a real signal without the last axis, which would hold its real and imaginary parts.
    if node.op_type == "STFT" and signal is not None and len(known_sizes(signal) or ()) == 2:
        mended[0] = edit.op("Unsqueeze", signal, [2])
    if not mended:
        return None
    inputs: list[Operand] = [mended.get(index, value) for index, value in enumerate(node.inputs)]
    return edit.multi_op(node.op_type, len(node.outputs), *inputs, **attributes(node))
