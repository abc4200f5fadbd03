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
    if node.op_type not in ("Mul", "Div") or not is_float(node.outputs[0]):
        return None
    for gate in factors(node)[0]:
        curved, one = plus_number(gate)
        curve = inner(curved, "Erf", "Tanh") if one == 1 else None
        for x in _candidates(operand(curve)) if curve else ():
            tensors, number = factors(node, x)
            is_gated = len(tensors) == 2 and set(tensors) == {x, gate} and math.isclose(number, 0.5, rel_tol=1e-6)
            if curve and is_gated and dims(x) == dims(node.outputs[0]) and _is_gelus_curve(curve, x):
                return edit.op("Gelu", x, approximate="tanh" if curve.op_type == "Tanh" else "none")
    return None


def _candidates(value: ir.Value, depth: int = 3) -> list[ir.Value]:
    node = inner(value, "Add", "Mul", "Div") if depth else None
    return [each for read in (operands(node) if node else ()) for each in (read, *_candidates(read, depth - 1))]


def _is_gelus_curve(curve: ir.Node, x: ir.Value) -> bool:
    slope = math.sqrt(2 / math.pi)
    wanted = [0, math.sqrt(0.5), 0, 0] if curve.op_type == "Erf" else [0, slope, 0, slope * _CUBIC]
    found = _polynomial(operand(curve), x, depth=3)
    return found is not None and len(found) <= 4 and np.allclose(np.pad(found, (0, 4 - len(found))), wanted, rtol=1e-3)


def _polynomial(value: ir.Value, x: ir.Value, depth: int) -> Floats | None:
    """The coefficients of `value` in powers of x, lowest first."""
    tensors, number = factors_of(value, x)
    product = np.array([number])
    for tensor in tensors:
        term = np.array([0.0, 1.0])
        if tensor is not x:
            total = inner(tensor, "Add") if depth else None
            left, right = (_polynomial(each, x, depth - 1) for each in operands(total)) if total else (None, None)
            if left is None or right is None:
                return None
            term = np.polynomial.polynomial.polyadd(left, right)
        product = np.convolve(product, term)
    return product
