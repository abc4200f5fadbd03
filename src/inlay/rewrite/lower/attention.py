"""Spell out attention: ONNX's own operator, and ONNX Runtime's fused ones."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import attribute, constant, dims, is_float, is_used, operand, optional, rank
from inlay.rewrite.editor import Editor, Replacement

_MASKED = float(np.finfo(np.float32).min)
_MASKED_SCORES = 2  # of qk_matmul_output_mode


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if node.domain == "":
        return _standard(node, edit)
    if any(map(is_used, node.outputs[1:])) or attribute(node, "do_rotary", 0):
        return None
    return _packed(node, edit) if node.op_type == "Attention" else _multi_head(node, edit)


def _standard(node: ir.Node, edit: Editor) -> Replacement:
    counts = [attribute(node, name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, key, value = (_heads(operand(node, index), count, edit) for index, count in enumerate(counts))
    earlier = dims(past)[2] if (past := optional(node, 4)) else 0
    if past:
        key = edit.concat([past, key], 2)
        value = edit.concat([optional(node, 5), value], 2)
    mask = optional(node, 3)
    visible = _visible(node, dims(query)[2], dims(key)[2], earlier)
    if visible is None or (mask and dims(mask)[-1:] not in ((), (1,), dims(key)[2:3])):
        return None
    if (array := constant(mask)) is not None and np.isneginf(array).any():
        visible = visible & ~np.isneginf(array)
        mask = edit.constant(np.where(np.isneginf(array), np.float32(0), array))
    biases = [mask] if mask and is_float(mask) else []
    allowed = None if visible.all() else edit.constant(visible)
    if mask and not biases:
        allowed = edit.op("And", mask, allowed) if allowed else mask
    shown = attribute(node, "qk_matmul_output_mode", 0)
    if allowed and shown == _MASKED_SCORES and any(map(is_used, node.outputs[3:])):
        return None  # They hold infinities, which no NPU gives.
    if allowed:
        biases.append(edit.op("Where", allowed, 0.0, _MASKED))
    context, scores = _attend(node, query, key, value, biases, edit)
    if allowed:  # A row with no open position gives zeros.
        is_open = edit.op("ReduceMax", edit.op("Where", allowed, 1.0, 0.0), [-1])
        context = edit.op("Mul", context, is_open)
        scores[-1] = edit.op("Mul", scores[-1], is_open)
    return [context if rank(operand(node)) == 4 else _flat(context, edit), key, value, scores[shown]]


def _visible(node: ir.Node, queries: int, keys: int, earlier: int) -> Array | None:
    """Which keys each query may see, by causality, its window and the cache's length. None if that is not constant."""
    lengths = constant(optional(node, 6))
    if lengths is None and optional(node, 6):
        return None
    visible = np.ones((queries, keys), bool) if lengths is None else np.arange(keys) < lengths.reshape(-1, 1, 1, 1)
    first = earlier if lengths is None else lengths.reshape(-1, 1, 1, 1) - queries
    ahead = np.arange(keys) - np.arange(queries)[:, None] - first
    left = attribute(node, "left_window_size", -1)
    right = 0 if attribute(node, "is_causal", 0) else attribute(node, "right_window_size", -1)
    return np.asarray(visible & ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right)))


def _packed(node: ir.Node, edit: Editor) -> Replacement:
    weight = operand(node, 1)
    bias = optional(node, 2)
    if optional(node, 4):
        return None
    sizes = attribute(node, "qkv_hidden_sizes") or [dims(weight)[1] // 3] * 3
    projections = [edit.op("MatMul", operand(node), part) for part in edit.split(weight, 1, sizes)]
    return _with_padding(node, projections, bias, optional(node, 3), optional(node, 5), edit)


def _multi_head(node: ir.Node, edit: Editor) -> Replacement:
    projections = [value for value in node.inputs[:3] if value is not None]
    if len(projections) != 3 or optional(node, 6):
        return None
    return _with_padding(node, projections, optional(node, 3), optional(node, 4), optional(node, 5), edit)


def _with_padding(
    node: ir.Node,
    projections: list[ir.Value],
    bias: ir.Value | None,
    mask: ir.Value | None,
    score_bias: ir.Value | None,
    edit: Editor,
) -> Replacement:
    if bias is not None:
        if any(rank(value) != 3 for value in projections):
            return None
        parts = edit.split(bias, 0, [dims(value)[2] for value in projections])
        projections = [edit.op("Add", value, part) for value, part in zip(projections, parts, strict=True)]
    query, key, value = (_heads(each, attribute(node, "num_heads"), edit) for each in projections)
    (batch, _, keys, _) = dims(key)
    masked = attribute(node, "mask_filter_value", -10000.0)
    biases = [] if score_bias is None else [score_bias]
    if mask is not None:
        if dims(mask) == (batch,):  # each sequence's length
            allowed = edit.op("Less", np.arange(keys, dtype=np.int32), edit.reshape(mask, [batch, 1]))
        elif rank(mask) in (2, 3):
            allowed = edit.op("Greater", mask, np.int32(0))
        else:
            return None
        shape = [batch, 1, math.prod(dims(allowed)) // (batch * keys), keys]
        biases.append(edit.op("Where", edit.reshape(allowed, shape), 0.0, masked))
    if attribute(node, "unidirectional", 0):
        biases.append(edit.constant(np.triu(np.full((dims(query)[2], keys), _MASKED, np.float32), 1)))
    context, _ = _attend(node, query, key, value, biases, edit)
    return _flat(context, edit)


def _heads(value: ir.Value, count: int, edit: Editor) -> ir.Value:
    """The tensor as [batch, heads, positions, head size]."""
    if rank(value) == 4:
        return value
    batch, length, width = dims(value)
    return edit.transpose(edit.reshape(value, [batch, length, count, width // count]), [0, 2, 1, 3])


def _flat(value: ir.Value, edit: Editor) -> ir.Value:
    batch, count, length, size = dims(value)
    return edit.reshape(edit.transpose(value, [0, 2, 1, 3]), [batch, length, count * size])


def _attend(
    node: ir.Node, query: ir.Value, key: ir.Value, value: ir.Value, biases: list[ir.Value], edit: Editor
) -> tuple[ir.Value, list[ir.Value]]:
    """The context, and the scores at each of their steps: scaled, capped, masked, and as probabilities."""
    batch, count, length, size = dims(query)
    _, kv_count, keys, _ = dims(key)
    # The queries that share a key head are stacked, so that keys and values need not be repeated.
    stacked = edit.reshape(query, [batch, kv_count, count // kv_count * length, size])
    scores = edit.op("MatMul", stacked, edit.transpose(key, [0, 1, 3, 2]))
    scores = edit.op("Mul", edit.reshape(scores, [batch, count, length, keys]), attribute(node, "scale") or size**-0.5)
    cap = attribute(node, "softcap", 0)
    capped = edit.op("Mul", edit.op("Tanh", edit.op("Mul", scores, 1 / cap)), cap) if cap else scores
    masked = capped
    for bias in biases:
        masked = edit.op("Add", masked, bias)
    probabilities = edit.op("Softmax", masked, axis=-1)
    context = edit.op("MatMul", edit.reshape(probabilities, [*dims(stacked)[:3], keys]), value)
    return edit.reshape(context, [batch, count, length, dims(value)[3]]), [scores, capped, masked, probabilities]
