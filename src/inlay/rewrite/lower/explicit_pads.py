"""`auto_pad` and `ceil_mode` become the pads that they stand for, in a convolution or a MaxPool."""

import onnx_ir as ir

from inlay.graph.operators import needed_pads, windows
from inlay.graph.values import attributes
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    pads = needed_pads(windows(node))
    options = attributes(node) | {"auto_pad": None, "ceil_mode": None, "pads": pads}
    return edit.multi_op(node.op_type, len(node.outputs), *node.inputs, **options)
