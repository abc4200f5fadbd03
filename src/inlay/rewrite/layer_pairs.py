"""Two layers between which each channel can be scaled: the first takes a factor, and the second undoes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import attribute, attributes, dims, operand, optional, privately_made_by, results
from inlay.rewrite.editor import Editor
from inlay.rewrite.patterns import free_weight

_LAYERS = ("Conv", "Gemm", "MatMul")
# These commute with a positive factor on a channel.
_PASS_FACTORS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool")


@dataclass(frozen=True)
class LayerPair:
    """Weights are [groups, outputs of a group, inputs of a group, taps]."""

    source: ir.Node
    source_weights: Floats
    bias: Floats | None
    # The nearest to the reader comes first.
    between: Sequence[ir.Node]
    reader: ir.Node
    reader_weights: Floats

    @classmethod
    def ending_at(cls, reader: ir.Node) -> LayerPair | None:
        reader_weights = _grouped_weights(reader)
        if reader_weights is None:
            return None
        source, between = _layer_before(reader)
        if source is None or (source.op_type == "Conv") != (reader.op_type == "Conv"):
            return None
        # A matrix product has its channels on the last axis, which a pool would mix.
        if reader.op_type != "Conv" and any("Pool" in step.op_type for step in between):
            return None
        source_weights = _grouped_weights(source)
        if source_weights is None:
            return None
        bias = free_weight(optional(source, 2))
        if bias is None and optional(source, 2) is not None:
            return None
        return cls(source, source_weights, bias, between, reader, reader_weights)

    @property
    def is_read_depthwise(self) -> bool:
        """Such a reader has a scale for each of the channels, so its weights take any factors at no cost."""
        groups, _, inputs_of_a_group, _ = self.reader_weights.shape
        return bool(groups > 1 and inputs_of_a_group == 1)

    def divided(self, divisors: Floats, edit: Editor) -> ir.Value:
        """The reader's result, from layers between which each channel is divided so."""
        smaller = self.source_weights / divisors.reshape(len(self.source_weights), -1, 1, 1)
        constants = [_ungrouped(self.source, smaller)]
        if self.bias is not None:
            constants.append(self.bias / divisors)
        value = edit.op(self.source.op_type, operand(self.source), *constants, **attributes(self.source))
        for step in reversed(self.between):
            value = edit.op(step.op_type, value, *step.inputs[1:], **attributes(step))
        reader = self.reader
        larger = self.reader_weights * divisors.reshape(len(self.reader_weights), 1, -1, 1)
        return edit.op(reader.op_type, value, _ungrouped(reader, larger), *reader.inputs[2:], **attributes(reader))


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
