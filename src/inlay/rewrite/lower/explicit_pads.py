"""A convolution's `auto_pad` becomes the pads that it stands for."""

from __future__ import annotations

import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attributes
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    axes = windows(node)
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    return edit.op("Conv", *node.inputs, **{**attributes(node), "auto_pad": None, "pads": pads})
