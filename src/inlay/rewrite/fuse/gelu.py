"""Fuse a spelled-out GELU, exact or by tanh, in any order of its products."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import dims, is_float, operand, operands
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import factors, factors_of, inner, plus_number

_CUBIC = 0.044715


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """Look for 0.5 * x * gate, where the gate is 1 + curve(a polynomial of x), and the curve is Erf or Tanh."""
    if node.op_type not in ("Mul", "Div") or not is_float(node.outputs[0]):
        return None
    gates, _ = factors(node)
    for gate in gates:
        curved, offset = plus_number(gate)
        curve = inner(curved, "Erf", "Tanh")
        if curve is None or offset != 1:
            continue
        for x in _candidates(operand(curve)):
            if not _is_half_product(node, x, gate) or not _has_gelus_polynomial(curve, x):
                continue
            if curve.op_type == "Tanh":
                return edit.op("Gelu", x, approximate="tanh")
            return edit.op("Gelu", x, approximate="none")
    return None


def _candidates(value: ir.Value, depth: int = 3) -> list[ir.Value]:
    """The tensors of which this one may be a polynomial."""
    node = inner(value, "Add", "Mul", "Div")
    if node is None or not depth:
        return []
    candidates = []
    for source in operands(node):
        candidates.append(source)
        candidates += _candidates(source, depth - 1)
    return candidates


def _is_half_product(node: ir.Node, x: ir.Value, gate: ir.Value) -> bool:
    """Whether the node computes 0.5 * x * gate, in the shape of x."""
    tensors, number = factors(node, x)
    if len(tensors) != 2 or set(tensors) != {x, gate}:
        return False
    return math.isclose(number, 0.5, rel_tol=1e-6) and dims(x) == dims(node.outputs[0])


def _has_gelus_polynomial(curve: ir.Node, x: ir.Value) -> bool:
    if curve.op_type == "Erf":
        wanted = [0, math.sqrt(0.5), 0, 0]
    else:
        slope = math.sqrt(2 / math.pi)
        wanted = [0, slope, 0, slope * _CUBIC]
    found = _polynomial(operand(curve), x, depth=3)
    if found is None or len(found) > len(wanted):
        return False
    padded = np.pad(found, (0, len(wanted) - len(found)))
    return np.allclose(padded, wanted, rtol=1e-3)


def _polynomial(value: ir.Value, x: ir.Value, depth: int) -> Floats | None:
    """The coefficients of `value` in powers of x, lowest first."""
    tensors, number = factors_of(value, x)
    product = np.array([number])
    for tensor in tensors:
        term = _polynomial_of_factor(tensor, x, depth)
        if term is None:
            return None
        product = np.convolve(product, term)
    return product


def _polynomial_of_factor(factor: ir.Value, x: ir.Value, depth: int) -> Floats | None:
    """The same for one factor of a product, which must be x itself or a sum."""
    if factor is x:
        return np.array([0.0, 1.0])
    add = inner(factor, "Add")
    if add is None or not depth:
        return None
    left = _polynomial(operand(add), x, depth - 1)
    right = _polynomial(operand(add, 1), x, depth - 1)
    if left is None or right is None:
        return None
    return np.asarray(np.polynomial.polynomial.polyadd(left, right))
