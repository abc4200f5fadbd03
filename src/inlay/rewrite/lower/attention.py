"""Spell out attention: ONNX's own operator, and ONNX Runtime's fused ones."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import is_standard
from inlay.graph.values import attribute, constant, dims, has_used_outputs, is_float, operand, optional, rank
from inlay.rewrite.editor import Editor, Replacement

_MASKED = float(np.finfo(np.float32).min)
# With this `qk_matmul_output_mode`, the node's fourth output holds the scores after the mask.
_MASKED_SCORES = 2


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if is_standard(node):
        return _standard(node, edit)
    if has_used_outputs(node, 1) or attribute(node, "do_rotary", 0):
        return None
    if node.op_type == "Attention":
        return _packed(node, edit)
    return _multi_head(node, edit)


def _standard(node: ir.Node, edit: Editor) -> Replacement:
    """ONNX's own Attention."""
    query = _split_heads(operand(node, 0), attribute(node, "q_num_heads"), edit)
    key = _split_heads(operand(node, 1), attribute(node, "kv_num_heads"), edit)
    value = _split_heads(operand(node, 2), attribute(node, "kv_num_heads"), edit)
    mask = optional(node, 3)
    past_key = optional(node, 4)
    past_value = optional(node, 5)

    past_length = 0
    if past_key is not None:
        past_length = dims(past_key)[2]
        key = edit.concat([past_key, key], 2)
        value = edit.concat([past_value, value], 2)
    key_count = dims(key)[2]
    visible = _visible(node, dims(query)[2], key_count, past_length)
    if visible is None:
        return None
    if mask is not None and rank(mask) > 0 and dims(mask)[-1] not in (1, key_count):
        return None

    biases, allowed = _split_mask(mask, visible, edit)
    shown_scores = attribute(node, "qk_matmul_output_mode", 0)
    if allowed is not None:
        # The masked scores hold infinities, which no NPU gives.
        if shown_scores == _MASKED_SCORES and has_used_outputs(node, 3):
            return None
        biases.append(edit.op("Where", allowed, 0.0, _MASKED))

    context, scores = _attend(node, query, key, value, biases, edit)
    if allowed is not None:
        # A row with no open position gives zeros.
        is_open = edit.op("Where", allowed, 1.0, 0.0)
        row_is_open = edit.op("ReduceMax", is_open, [-1])
        context = edit.op("Mul", context, row_is_open)
        scores[-1] = edit.op("Mul", scores[-1], row_is_open)
    if rank(operand(node)) != 4:
        context = _merge_heads(context, edit)
    return [context, key, value, scores[shown_scores]]


def _visible(node: ir.Node, query_count: int, key_count: int, past_length: int) -> Array | None:
    """Which keys each query may see, by causality, its window and the cache's length. None if that is not constant."""
    key_positions = np.arange(key_count)
    first_query: int | Array
    if optional(node, 6) is None:
        visible = np.ones((query_count, key_count), bool)
        first_query = past_length
    else:
        lengths = constant(operand(node, 6))
        if lengths is None:
            return None
        lengths = lengths.reshape(-1, 1, 1, 1)
        visible = key_positions < lengths
        first_query = lengths - query_count

    # This is how far each key lies ahead of each query.
    ahead = key_positions - np.arange(query_count)[:, None] - first_query
    left = attribute(node, "left_window_size", -1)
    right = attribute(node, "right_window_size", -1)
    if attribute(node, "is_causal", 0):
        right = 0
    # A window of a negative size has no limit.
    within_left = (left < 0) | (ahead >= -left)
    within_right = (right < 0) | (ahead <= right)
    return np.asarray(visible & within_left & within_right)


def _split_mask(mask: ir.Value | None, visible: Array, edit: Editor) -> tuple[list[ir.Value], ir.Value | None]:
    """The floats to add to the scores, and a boolean tensor of the positions that are allowed, unless all are."""
    array = constant(mask)
    if array is not None and np.isneginf(array).any():
        visible = visible & ~np.isneginf(array)
        mask = edit.constant(np.where(np.isneginf(array), np.float32(0), array))

    allowed = None
    if not visible.all():
        allowed = edit.constant(visible)
    if mask is None:
        return [], allowed
    if is_float(mask):
        return [mask], allowed
    if allowed is None:
        return [], mask
    return [], edit.op("And", mask, allowed)


def _packed(node: ir.Node, edit: Editor) -> Replacement:
    """ONNX Runtime's Attention, which has the weights of the queries, keys and values in one matrix."""
    weight = operand(node, 1)
    has_past = optional(node, 4) is not None
    if has_past:
        return None
    sizes = attribute(node, "qkv_hidden_sizes")
    if not sizes:
        sizes = [dims(weight)[1] // 3] * 3
    projections = [edit.op("MatMul", operand(node), part) for part in edit.split(weight, 1, sizes)]
    return _from_projections(node, projections, edit, bias=optional(node, 2), mask=optional(node, 3))


def _multi_head(node: ir.Node, edit: Editor) -> Replacement:
    """ONNX Runtime's MultiHeadAttention, which is given its queries, keys and values."""
    projections = [value for value in node.inputs[:3] if value is not None]
    has_past = optional(node, 6) is not None
    if len(projections) != 3 or has_past:
        return None
    return _from_projections(node, projections, edit, bias=optional(node, 3), mask=optional(node, 4))


def _from_projections(
    node: ir.Node, projections: list[ir.Value], edit: Editor, *, bias: ir.Value | None, mask: ir.Value | None
) -> Replacement:
    """What ONNX Runtime's two operators have in common, once the queries, keys and values are there."""
    if bias is not None:
        if any(rank(projection) != 3 for projection in projections):
            return None
        widths = [dims(projection)[2] for projection in projections]
        for index, part in enumerate(edit.split(bias, 0, widths)):
            projections[index] = edit.op("Add", projections[index], part)
    head_count = attribute(node, "num_heads")
    query = _split_heads(projections[0], head_count, edit)
    key = _split_heads(projections[1], head_count, edit)
    value = _split_heads(projections[2], head_count, edit)
    batch, _, key_count, _ = dims(key)

    biases = []
    score_bias = optional(node, 5)
    if score_bias is not None:
        biases.append(score_bias)
    if mask is not None:
        allowed = _not_padding(mask, batch, key_count, edit)
        if allowed is None:
            return None
        biases.append(edit.op("Where", allowed, 0.0, attribute(node, "mask_filter_value", -10000.0)))
    if attribute(node, "unidirectional", 0):
        all_masked = np.full((dims(query)[2], key_count), _MASKED, np.float32)
        biases.append(edit.constant(np.triu(all_masked, 1)))

    context, _ = _attend(node, query, key, value, biases, edit)
    return _merge_heads(context, edit)


def _not_padding(mask: ir.Value, batch: int, key_count: int, edit: Editor) -> ir.Value | None:
    """A boolean tensor of the keys that an integer mask allows, in a shape that broadcasts against the scores."""
    if dims(mask) == (batch,):
        # Such a mask holds the length of each sequence.
        lengths = edit.reshape(mask, [batch, 1])
        allowed = edit.op("Less", np.arange(key_count, dtype=np.int32), lengths)
    elif rank(mask) in (2, 3):
        allowed = edit.op("Greater", mask, np.int32(0))
    else:
        return None
    rows = math.prod(dims(allowed)) // (batch * key_count)
    return edit.reshape(allowed, [batch, 1, rows, key_count])


def _split_heads(value: ir.Value, head_count: int, edit: Editor) -> ir.Value:
    """The tensor as [batch, heads, positions, head size]."""
    if rank(value) == 4:
        return value
    batch, length, width = dims(value)
    heads = edit.reshape(value, [batch, length, head_count, width // head_count])
    return edit.transpose(heads, [0, 2, 1, 3])


def _merge_heads(value: ir.Value, edit: Editor) -> ir.Value:
    batch, head_count, length, head_size = dims(value)
    by_position = edit.transpose(value, [0, 2, 1, 3])
    return edit.reshape(by_position, [batch, length, head_count * head_size])


def _attend(
    node: ir.Node, query: ir.Value, key: ir.Value, value: ir.Value, biases: list[ir.Value], edit: Editor
) -> tuple[ir.Value, list[ir.Value]]:
    """The context, and the scores at each of their steps: scaled, capped, masked, and as probabilities."""
    batch, head_count, length, head_size = dims(query)
    _, kv_head_count, key_count, _ = dims(key)

    # The queries that share a key head are stacked, so that keys and values need not be repeated.
    stacked_length = head_count // kv_head_count * length
    stacked = edit.reshape(query, [batch, kv_head_count, stacked_length, head_size])
    products = edit.op("MatMul", stacked, edit.transpose(key, [0, 1, 3, 2]))
    products = edit.reshape(products, [batch, head_count, length, key_count])
    scaled = edit.op("Mul", products, attribute(node, "scale") or head_size**-0.5)

    capped = scaled
    cap = attribute(node, "softcap", 0)
    if cap:
        bounded = edit.op("Tanh", edit.op("Mul", scaled, 1 / cap))
        capped = edit.op("Mul", bounded, cap)
    masked = capped
    for bias in biases:
        masked = edit.op("Add", masked, bias)
    probabilities = edit.op("Softmax", masked, axis=-1)

    stacked_probabilities = edit.reshape(probabilities, [batch, kv_head_count, stacked_length, key_count])
    context = edit.op("MatMul", stacked_probabilities, value)
    context = edit.reshape(context, [batch, head_count, length, dims(value)[3]])
    return context, [scaled, capped, masked, probabilities]
