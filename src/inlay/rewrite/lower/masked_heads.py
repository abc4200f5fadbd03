"""Attention that hides padding gets a branch for each head, whose softmax selects by the mask and does not add it.

A hidden key's score becomes its row's least, less a margin. Qualcomm's compiler makes one kernel of that.
"""

from typing import NamedTuple

import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.values import (
    ORIGIN,
    axis_of,
    both_ways,
    constant,
    dims,
    is_float,
    is_static,
    made_by,
    operand,
    operands,
    origin,
    privately_made_by,
    rank,
    scalar,
)
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.masks import LEAST_MASK_DEPTH

# A hidden key then weighs less than 2e-11 of any other.
_MARGIN = -25.0
_HEADS_FIRST = [0, 2, 1, 3]
_KEYS_AS_COLUMNS = [0, 2, 3, 1]
_ELEMENT_BY_ELEMENT = ("And", "Cast", "Equal", "Expand", "Mul", "Not", "Sub", "Where")
# This key of a mask's `meta` holds the condition that all the layers share.
_IS_OPEN = "is_open"


class PaddedAttention(NamedTuple):
    # Each of these Transposes reads [1, tokens, heads, head size].
    queries: ir.Node
    keys: ir.Node
    values: ir.Node
    scores: ir.Node
    softmax: ir.Node
    mix: ir.Node
    # This is what is added to the scores.
    mask: ir.Value


def padded_attention(node: ir.Node) -> PaddedAttention | None:
    """The attention whose heads this Transpose joins, if all its queries have one mask."""
    if node.op_type != "Transpose" or permutation(node) != _HEADS_FIRST:
        return None
    mix = privately_made_by(operand(node), "MatMul")
    if mix is None:
        return None
    softmax = privately_made_by(operand(mix), "Softmax")
    if softmax is None or axis_of(softmax, -1) != 3:
        return None
    for unmasked, mask in both_ways(privately_made_by(operand(softmax), "Add")):
        scores = privately_made_by(unmasked, "MatMul")
        if scores is None or not is_static(mask) or rank(mask) != 4 or dims(mask)[:2] != (1, 1):
            continue
        queries = _split_into_heads(operand(scores), _HEADS_FIRST)
        keys = _split_into_heads(operand(scores, 1), _KEYS_AS_COLUMNS)
        values = _split_into_heads(operand(mix, 1), _HEADS_FIRST)
        if not (queries and keys and values):
            continue
        head_counts = {dims(operand(transpose))[2] for transpose in (queries, keys, values)}
        if len(head_counts) == 1 and _switch_of(mask) is not None and _is_alike_for_all_queries(mask):
            return PaddedAttention(queries, keys, values, scores, softmax, mix, mask)
    return None


def lower(node: ir.Node, edit: Editor) -> Replacement:
    attention = padded_attention(node)
    if attention is None:
        return None
    _, _, heads, size = dims(operand(attention.queries))
    value_size = dims(operand(attention.values))[3]
    is_open = _is_open(attention, edit)
    queries = _as_rows(attention.queries, edit)
    keys = edit.op("Transpose", _as_rows(attention.keys, edit), perm=[0, 1, 3, 2])
    values = _as_rows(attention.values, edit)

    mixed = []
    for head in range(heads):
        its_queries = edit.slice(queries, 3, head * size, (head + 1) * size)
        its_keys = edit.slice(keys, 2, head * size, (head + 1) * size)
        its_values = edit.slice(values, 3, head * value_size, (head + 1) * value_size)
        scores = edit.op("MatMul", its_queries, its_keys)
        least = edit.op("ReduceMin", scores, [-1], keepdims=1)
        floor = edit.op("Add", least, _MARGIN)
        masked = edit.op("Where", is_open, scores, floor)
        probabilities = edit.op("Softmax", masked, axis=-1)
        mixed.append(edit.op("MatMul", probabilities, its_values))

        _stand_for(attention.scores, scores)
        _stand_for(attention.softmax, least, floor, masked, probabilities)
        _stand_for(attention.mix, mixed[-1])
    return edit.reshape(edit.concat(mixed, 3), dims(node.outputs[0]))


def _stand_for(original: ir.Node, *values: ir.Value) -> None:
    """A recipe, a report and the choice of a precision all know these nodes by the user's own."""
    for value in values:
        producer = value.producer()
        assert producer is not None
        producer.meta[ORIGIN] = origin(original)


def _split_into_heads(value: ir.Value, order: list[int]) -> ir.Node | None:
    transpose = privately_made_by(value, "Transpose")
    if transpose is None or not is_static(value) or permutation(transpose) != order or dims(value)[0] != 1:
        return None
    return transpose


def _as_rows(transpose: ir.Node, edit: Editor) -> ir.Value:
    _, tokens, heads, size = dims(operand(transpose))
    return edit.reshape(operand(transpose), [1, 1, tokens, heads * size])


def _is_open(attention: PaddedAttention, edit: Editor) -> ir.Value:
    """Where each query sees each key, as a comparison with zero, which is the form that the compiler looks for."""
    switch = _switch_of(attention.mask)
    assert switch is not None
    shape = (1, 1, *dims(attention.scores.outputs[0])[2:])
    made: dict[tuple[int, ...], ir.Value] = switch.meta.setdefault(_IS_OPEN, {})
    if shape not in made:
        is_hidden = switch
        if not is_float(switch):
            is_hidden = edit.op("Where", switch, 0.0, 1.0)
        if dims(is_hidden) != shape:
            is_hidden = edit.op("Expand", is_hidden, list(shape))
        made[shape] = edit.op("Equal", is_hidden, 0.0)
    return made[shape]


def _switch_of(mask: ir.Value) -> ir.Value | None:
    """What decides between 0 and a huge negative number: booleans that are true for 0, or floats that are 0 for it."""
    expand = made_by(mask, "Expand")
    if expand is not None:
        return _switch_of(operand(expand))
    for switch, depth in both_ways(made_by(mask, "Mul")):
        if _is_deep(depth) and _is_one_less_integers(switch):
            return switch
    choice = made_by(mask, "Where")
    if choice is None:
        return None
    condition, if_true, if_false = operands(choice)
    if scalar(if_true) == 0 and _is_deep(if_false):
        return condition
    cast = made_by(condition, "Cast")
    if cast is not None and operand(cast) is if_false and _is_deep(if_true) and _is_one_less_integers(if_false):
        return if_false
    return None


def _is_deep(value: ir.Value) -> bool:
    number = scalar(value)
    return number is not None and number <= -LEAST_MASK_DEPTH


def _is_one_less_integers(value: ir.Value) -> bool:
    difference = made_by(value, "Sub")
    if difference is None or scalar(operand(difference)) != 1:
        return False
    cast = made_by(operand(difference, 1), "Cast")
    return cast is not None and not is_float(operand(cast))


def _is_alike_for_all_queries(mask: ir.Value) -> bool:
    """A mask that hides all the keys from some query leaves it a mix that depends on how the mask is applied."""
    waiting = [mask]
    seen = set()
    while waiting:
        value = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        if not is_static(value):
            return False
        if rank(value) < 2 or dims(value)[-2] == 1:
            continue
        array = constant(value)
        node = made_by(value, *_ELEMENT_BY_ELEMENT)
        if node is not None:
            waiting += operands(node)
        elif array is None or (array != array[..., :1, :]).any():
            return False
    return True
