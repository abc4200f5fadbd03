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
# A channel is dead if its weights are below this fraction of the largest. Training can leave most channels far below
# it, and they say nothing of the rest.
_DEAD = 1e-5


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """Equalize the channels that the layer `node` reads, between it and the layer that makes them."""
    reader_weights = _grouped_weights(node)
    if reader_weights is None:
        return None
    source, between = _layer_before(node)
    if source is None or (source.op_type == "Conv") != (node.op_type == "Conv"):
        return None
    # A matrix product has its channels on the last axis, which a pool would mix.
    if node.op_type != "Conv" and any("Pool" in step.op_type for step in between):
        return None
    source_weights = _grouped_weights(source)
    if source_weights is None:
        return None
    bias = free_weight(optional(source, 2))
    if bias is None and optional(source, 2) is not None:
        return None

    source_peaks = np.abs(source_weights).max(axis=(2, 3)).ravel()
    if bias is not None and bias.size == source_peaks.size:
        source_peaks = np.maximum(source_peaks, np.abs(bias).ravel())
    reader_peaks = np.abs(reader_weights).max(axis=(1, 3)).ravel()
    groups = attribute(node, "group", 1)
    excess = _excess(source_peaks, reader_peaks, is_depthwise=groups > 1 and groups == len(reader_peaks))
    if excess is None:
        return None

    smaller = source_weights / excess.reshape(len(source_weights), -1, 1, 1)
    constants = [_ungrouped(source, smaller)]
    if bias is not None:
        constants.append(bias / excess)
    value = edit.op(source.op_type, operand(source), *constants, **attributes(source))
    for step in reversed(between):
        value = edit.op(step.op_type, value, *step.inputs[1:], **attributes(step))
    larger = reader_weights * excess.reshape(len(reader_weights), 1, -1, 1)
    return edit.op(node.op_type, value, _ungrouped(node, larger), *node.inputs[2:], **attributes(node))


def _layer_before(node: ir.Node) -> tuple[ir.Node | None, list[ir.Node]]:
    """The layer that makes the node's input, and the nodes between the two, the nearest to `node` first."""
    between = []
    value = operand(node)
    while step := privately_made_by(value, *_PASS_FACTORS):
        if len(results(step)) != 1:
            break
        between.append(step)
        value = operand(step)
    return privately_made_by(value, *_LAYERS), between


def _excess(source_peaks: Floats, reader_peaks: Floats, *, is_depthwise: bool) -> Floats | None:
    """The factor by which each channel is too large, given its largest weight in each layer. None if all is well."""
    alive = (source_peaks > _DEAD * source_peaks.max()) & (reader_peaks > _DEAD * reader_peaks.max())
    if not alive.any():
        return None
    too_large = np.where(alive, source_peaks / np.median(source_peaks[alive]), 1)
    too_small = np.median(reader_peaks[alive]) / np.where(alive, reader_peaks, 1)
    if is_depthwise:
        # A depthwise reader has a scale for each channel anyway.
        too_small = too_large
    # A channel is out of line only if it is made too large and read too small, or the other way round.
    excess = np.median([too_large, too_small, np.ones_like(too_large)], axis=0).astype(np.float32)
    if excess.max() < _TOLERATED_RATIO:
        return None
    return np.asarray(np.maximum(excess, 1))


def _grouped_weights(node: ir.Node) -> Floats | None:
    """The layer's weights as [groups, outputs of a group, inputs of a group, taps]."""
    if node.op_type not in _LAYERS or attribute(node, "transA", 0):
        return None
    weight = free_weight(node.inputs[1])
    if weight is None or (node.op_type != "Conv" and weight.ndim != 2):
        return None
    if not _has_outputs_first(node):
        weight = weight.T
    groups = attribute(node, "group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _ungrouped(node: ir.Node, grouped: Floats) -> Floats:
    """Grouped weights, in the layer's own shape again."""
    if _has_outputs_first(node):
        return grouped.reshape(dims(operand(node, 1)))
    return grouped[0, :, :, 0].T


def _has_outputs_first(node: ir.Node) -> bool:
    return node.op_type == "Conv" or bool(attribute(node, "transB", 0))
