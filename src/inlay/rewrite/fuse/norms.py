"""Fuse a spelled-out LayerNorm or RMSNorm. Quantized apart, its square and its quotient lose most of their bits."""

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import OPSET
from inlay.graph.values import dims, operand, rank
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import divided_by_root_mean_square, inner, trailing_mean


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """The scale and bias that follow are folded in by `affine`."""
    found = divided_by_root_mean_square(node)
    if found is None:
        return None
    x, axis, epsilon = found
    ones = np.ones(dims(x)[axis:], np.float32)
    options = {"axis": axis - rank(x), "epsilon": epsilon}
    centred = inner(x, "Sub")
    if centred and trailing_mean(operand(centred, 1)) == (operand(centred), axis):
        return edit.op("LayerNormalization", operand(centred), ones, 0 * ones, **options)
    return edit.op("RMSNormalization", x, ones, **options) if edit.graph.opset_imports[""] >= OPSET else None
