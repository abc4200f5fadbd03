"""Fuse a spelled-out LayerNorm or RMSNorm. Quantized apart, its square and its quotient lose most of their bits."""

import onnx_ir as ir

from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import spelled_norm


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """The scale and bias that follow are folded in by `affine`."""
    norm = spelled_norm(node)
    if norm is None or not norm.is_over_last_axes:
        return None
    return norm.fused(norm.x, edit)
