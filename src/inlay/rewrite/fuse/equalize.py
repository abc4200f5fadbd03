"""Even out channels that one layer makes huge and the next undoes: they would take the tensor's one scale."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import attribute, attributes, dims, operand, optional, privately_made_by, results
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

_LAYERS = ("Conv", "Gemm", "MatMul")
# These commute with a positive factor on a channel.
_PASS_FACTORS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool")
_TOLERATED_RATIO = 8
_DEAD = 1e-5  # of the largest weight. Training can leave most channels far below it, and they say nothing of the rest.


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """Equalize the channels that the layer `node` reads."""
    reader = _weights(node)
    if reader is None:
        return None
    between = []
    value = operand(node)
    while (step := privately_made_by(value, *_PASS_FACTORS)) and len(results(step)) == 1:
        between.append(step)
        value = operand(step)
    source = privately_made_by(value, *_LAYERS)
    writer = _weights(source) if source else None
    if source is None or writer is None or (source.op_type == "Conv") != (node.op_type == "Conv"):
        return None
    bias = free_weight(optional(source, 2))
    if (bias is None and optional(source, 2)) or (
        node.op_type != "Conv" and any("Pool" in each.op_type for each in between)
    ):
        return None
    made = np.abs(writer).max(axis=(2, 3)).ravel()
    read = np.abs(reader).max(axis=(1, 3)).ravel()
    made = made if bias is None or bias.size != made.size else np.maximum(made, np.abs(bias).ravel())
    alive = (made > _DEAD * made.max()) & (read > _DEAD * read.max())
    if not alive.any():
        return None
    # A channel is out of line only if it is made too large and read too small, or the other way round.
    too_large = np.where(alive, made / np.median(made[alive]), 1)
    too_small = np.median(read[alive]) / np.where(alive, read, 1)
    if attribute(node, "group", 1) == len(read) > 1:  # A depthwise reader has a scale for each channel anyway.
        too_small = too_large
    excess = np.median([too_large, too_small, np.ones_like(too_large)], axis=0).astype(np.float32)
    if excess.max() < _TOLERATED_RATIO:
        return None
    excess = np.maximum(excess, 1)
    smaller = _restore(source, writer / excess.reshape(len(writer), -1, 1, 1))
    value = edit.op(
        source.op_type, operand(source), smaller, *([] if bias is None else [bias / excess]), **attributes(source)
    )
    for step in reversed(between):
        value = edit.op(step.op_type, value, *step.inputs[1:], **attributes(step))
    larger = _restore(node, reader * excess.reshape(len(reader), 1, -1, 1))
    return edit.op(node.op_type, value, larger, *node.inputs[2:], **attributes(node))


def _weights(node: ir.Node) -> Floats | None:
    """The layer's weights as [groups, outputs of a group, inputs of a group, taps]."""
    weight = free_weight(node.inputs[1]) if node.op_type in _LAYERS and not attribute(node, "transA", 0) else None
    if weight is None or (node.op_type != "Conv" and weight.ndim != 2):
        return None
    weight = weight if _has_outputs_first(node) else weight.T
    groups = attribute(node, "group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _restore(node: ir.Node, grouped: Floats) -> Floats:
    return grouped.reshape(dims(operand(node, 1))) if _has_outputs_first(node) else grouped[0, :, :, 0].T


def _has_outputs_first(node: ir.Node) -> bool:
    return node.op_type == "Conv" or bool(attribute(node, "transB", 0))
