"""Any Einsum becomes transposes, sums and matrix products."""

import math
from collections import Counter
from collections.abc import Collection

import onnx_ir as ir

from inlay.graph.values import attribute, constant, dims, operands, rank
from inlay.rewrite.editor import Editor, Replacement

Term = tuple[ir.Value, str]  # a tensor, and a letter for each of its axes


def lower(node: ir.Node, edit: Editor) -> Replacement:
    terms, wanted = _parse(attribute(node, "equation"), operands(node))
    terms = [_without_repeats(_without_ones(term, edit), edit) for term in terms]
    while True:
        needed = set(wanted).union(*(letters for _, letters in terms[2:]))
        if len(terms) == 1:
            value, letters = _summed(terms[0], needed, edit)
            order = [letters.index(letter) for letter in wanted if letter in letters]
            return edit.reshape(edit.transpose(value, order), dims(node.outputs[0]))
        left = _summed(terms[0], needed | set(terms[1][1]), edit)
        right = _summed(terms[1], needed | set(terms[0][1]), edit)
        # The NPU holds weights best on the right.
        pair = (right, left) if constant(left[0]) is not None else (left, right)
        terms[:2] = [_product(*pair, needed, edit)]


def _parse(equation: str, values: list[ir.Value]) -> tuple[list[Term], str]:
    """Split the equation into terms. An ellipsis becomes digits, aligned from the right."""
    inputs, arrow, wanted = equation.replace(" ", "").partition("->")
    written = inputs.split(",")
    widths = [rank(value) - len(term) + 3 if "..." in term else 0 for value, term in zip(values, written, strict=True)]
    digits = "0123456789"[: max(widths)]
    terms = [term.replace("...", digits[len(digits) - width :]) for term, width in zip(written, widths, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(key for key, count in Counter(inputs).items() if count == 1 and key.isalpha()))
    return list(zip(values, terms, strict=True)), wanted.replace("...", digits)


def _without_ones(term: Term, edit: Editor) -> Term:
    """Drop the axes of size 1, as broadcasting one is the same as not having it."""
    value, letters = term
    kept = [(letter, size) for letter, size in zip(letters, dims(value), strict=True) if size != 1]
    return edit.reshape(value, [size for _, size in kept]), "".join(letter for letter, _ in kept)


def _without_repeats(term: Term, edit: Editor) -> Term:
    """Take the diagonal for a repeated letter: every (n + 1)th element of the two axes laid flat."""
    value, letters = term
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        pair = [letters.index(repeated[0]), letters.rindex(repeated[0])]
        others = [axis for axis in range(len(letters)) if axis not in pair]
        size = dims(value)[pair[0]]
        flat = edit.reshape(edit.transpose(value, others + pair), [*(dims(value)[axis] for axis in others), size**2])
        value = edit.slice(flat, len(others), 0, size**2, size + 1)
        letters = "".join(letters[axis] for axis in others) + repeated[0]
    return value, letters


def _summed(term: Term, needed: Collection[str], edit: Editor) -> Term:
    value, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    total = edit.op("ReduceSum", value, axes, keepdims=0) if axes else value
    return total, "".join(letter for letter in letters if letter in needed)


def _product(left: Term, right: Term, needed: Collection[str], edit: Editor) -> Term:
    sizes = {
        letter: size for value, letters in (left, right) for letter, size in zip(letters, dims(value), strict=True)
    }
    batch = [letter for letter in left[1] if letter in right[1] and letter in needed]
    summed = [letter for letter in left[1] if letter in right[1] and letter not in needed]
    rows = [letter for letter in left[1] if letter not in right[1]]
    columns = [letter for letter in right[1] if letter not in left[1]]

    def matrices(term: Term, *groups: list[str]) -> ir.Value:
        ordered = edit.transpose(term[0], [term[1].index(letter) for group in (batch, *groups) for letter in group])
        shape = [math.prod(sizes[letter] for letter in group) for group in (batch, *groups)]
        return edit.reshape(ordered, shape if batch else shape[1:])

    product = edit.op("MatMul" if summed else "Mul", matrices(left, rows, summed), matrices(right, summed, columns))
    letters = "".join(batch + rows + columns)
    return edit.reshape(product, [sizes[letter] for letter in letters]), letters
