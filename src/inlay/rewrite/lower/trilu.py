"""Trilu becomes a choice by a constant triangle."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, operand, optional, scalar
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    diagonal = 0 if optional(node, 1) is None else scalar(optional(node, 1))
    if diagonal is None or x.dtype is None:
        return None
    kept = (np.triu if attribute(node, "upper", 1) else np.tril)(np.ones(dims(x)[-2:], bool), int(diagonal))
    if x.dtype == ir.DataType.BOOL:
        return edit.op("And", x, kept)
    return edit.op("Where", kept, x, np.zeros((), x.dtype.numpy()))
