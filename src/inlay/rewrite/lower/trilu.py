"""Trilu becomes a choice by a constant triangle."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, operand, optional_scalar
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    diagonal = optional_scalar(node, 1, 0)
    if diagonal is None or x.dtype is None:
        return None
    everything = np.ones(dims(x)[-2:], bool)
    if attribute(node, "upper", 1):
        kept = np.triu(everything, int(diagonal))
    else:
        kept = np.tril(everything, int(diagonal))
    if x.dtype == ir.DataType.BOOL:
        return edit.op("And", x, kept)
    return edit.op("Where", kept, x, np.zeros((), x.dtype.numpy()))
