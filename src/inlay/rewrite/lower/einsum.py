"""Any Einsum becomes transposes, sums and matrix products."""

import math
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from inlay.graph.values import attribute, constant, dims, operands, rank
from inlay.rewrite.editor import Editor, Replacement


class _Term(NamedTuple):
    """A tensor, and a letter for each of its axes."""

    value: ir.Value
    letters: str


def lower(node: ir.Node, edit: Editor) -> Replacement:
    parsed, wanted = _parse(attribute(node, "equation"), operands(node))
    terms = []
    for term in parsed:
        terms.append(_without_repeats(_without_ones(term, edit), edit))

    # Multiply the terms from the left, and sum over each letter as soon as nothing needs it any more.
    result, *waiting = terms
    while waiting:
        other = waiting.pop(0)
        needed = set(wanted)
        for term in waiting:
            needed.update(term.letters)
        left = _summed(result, needed | set(other.letters), edit)
        right = _summed(other, needed | set(result.letters), edit)
        # The NPU holds weights best on the right.
        if constant(left.value) is not None:
            left, right = right, left
        result = _product(left, right, needed, edit)

    result = _summed(result, wanted, edit)
    order = [result.letters.index(letter) for letter in wanted if letter in result.letters]
    return edit.reshape(edit.transpose(result.value, order), dims(node.outputs[0]))


def _parse(equation: str, values: list[ir.Value]) -> tuple[list[_Term], str]:
    """The equation's terms, and the letters of its result. An ellipsis becomes digits, aligned from the right."""
    inputs, arrow, wanted = equation.replace(" ", "").partition("->")
    written = inputs.split(",")

    ellipsis_ranks = []
    for value, letters in zip(values, written, strict=True):
        if "..." in letters:
            ellipsis_ranks.append(rank(value) - len(letters.replace("...", "")))
        else:
            ellipsis_ranks.append(0)
    digits = "0123456789"[: max(ellipsis_ranks)]

    terms = []
    for value, letters, ellipsis_rank in zip(values, written, ellipsis_ranks, strict=True):
        own_digits = digits[len(digits) - ellipsis_rank :]
        terms.append(_Term(value, letters.replace("...", own_digits)))

    # Without an arrow, the result has the letters that occur once, in alphabetical order.
    if not arrow:
        single = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
        wanted = "..." + "".join(sorted(single))
    return terms, wanted.replace("...", digits)


def _without_ones(term: _Term, edit: Editor) -> _Term:
    """Drop the axes of size 1, as broadcasting one is the same as not having it."""
    letters = ""
    shape = []
    for letter, size in zip(term.letters, dims(term.value), strict=True):
        if size != 1:
            letters += letter
            shape.append(size)
    return _Term(edit.reshape(term.value, shape), letters)


def _without_repeats(term: _Term, edit: Editor) -> _Term:
    while True:
        repeated = [letter for letter in term.letters if term.letters.count(letter) > 1]
        if not repeated:
            return term
        term = _diagonal(term, repeated[0], edit)


def _diagonal(term: _Term, letter: str, edit: Editor) -> _Term:
    """The diagonal of two axes of size n that have this letter: every (n + 1)th element of the two laid flat."""
    shape = dims(term.value)
    pair = [term.letters.index(letter), term.letters.rindex(letter)]
    size = shape[pair[0]]
    other_axes = [axis for axis in range(len(shape)) if axis not in pair]
    other_sizes = [shape[axis] for axis in other_axes]
    other_letters = "".join(term.letters[axis] for axis in other_axes)

    pair_last = edit.transpose(term.value, other_axes + pair)
    flat = edit.reshape(pair_last, [*other_sizes, size**2])
    diagonal = edit.slice(flat, len(other_axes), 0, size**2, size + 1)
    return _Term(diagonal, other_letters + letter)


def _summed(term: _Term, needed: Collection[str], edit: Editor) -> _Term:
    """The term, summed over the letters that are not needed."""
    letters = ""
    axes = []
    for axis, letter in enumerate(term.letters):
        if letter in needed:
            letters += letter
        else:
            axes.append(axis)
    if not axes:
        return term
    return _Term(edit.op("ReduceSum", term.value, axes, keepdims=0), letters)


def _product(left: _Term, right: _Term, needed: Collection[str], edit: Editor) -> _Term:
    """The product of two terms, as one of [batch, rows, summed] and [batch, summed, columns]."""
    sizes = dict(zip(left.letters, dims(left.value), strict=True))
    sizes.update(zip(right.letters, dims(right.value), strict=True))

    batch = ""
    rows = ""
    summed = ""
    for letter in left.letters:
        if letter not in right.letters:
            rows += letter
        elif letter in needed:
            batch += letter
        else:
            summed += letter
    columns = "".join(letter for letter in right.letters if letter not in left.letters)

    left_matrices = _as_matrices(left, batch, rows, summed, sizes, edit)
    right_matrices = _as_matrices(right, batch, summed, columns, sizes, edit)
    if summed:
        product = edit.op("MatMul", left_matrices, right_matrices)
    else:
        product = edit.op("Mul", left_matrices, right_matrices)
    letters = batch + rows + columns
    shape = [sizes[letter] for letter in letters]
    return _Term(edit.reshape(product, shape), letters)


def _as_matrices(term: _Term, batch: str, rows: str, columns: str, sizes: dict[str, int], edit: Editor) -> ir.Value:
    """The tensor with one axis for each of these groups of letters. An empty batch gets none."""
    order = [term.letters.index(letter) for letter in batch + rows + columns]
    groups = [rows, columns]
    if batch:
        groups.insert(0, batch)
    shape = []
    for group in groups:
        shape.append(math.prod(sizes[letter] for letter in group))
    return edit.reshape(edit.transpose(term.value, order), shape)
