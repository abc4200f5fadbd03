"""Rare functions of one tensor become common ones, in forms whose middle values stay small enough to quantize."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, constant, is_float, made_by, operand, optional, scalar
from inlay.rewrite.editor import Editor, Replacement

# These are the coefficients of x, x^3 and x^5 in a least-squares fit whose tanh is within 5e-5 of erf.
_ERF_BY_TANH = (1.1281233, 0.10414446, -0.0018154839)


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    if node.op_type == "Clip":
        return _clip(x, optional(node, 1), optional(node, 2), edit)
    if is_float(x):
        return _lower_float(node, edit)
    if node.op_type == "Neg" and x.dtype is not None:
        zero = np.zeros((), x.dtype.numpy())
        return edit.op("Sub", zero, x)
    return None


def _lower_float(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    match node.op_type:
        case "Pow":
            return _power(x, operand(node, 1), edit)
        case "Sigmoid":
            tanh = edit.op("Tanh", edit.op("Mul", x, 0.5))
            return edit.op("Add", edit.op("Mul", tanh, 0.5), 0.5)
        case "Softplus":
            return _softplus(x, edit)
        case "Mish":
            gate = edit.op("Tanh", _softplus(x, edit))
            return edit.op("Mul", x, gate)
        case "Softsign":
            divisor = edit.op("Add", edit.op("Abs", x), 1.0)
            return edit.op("Div", x, divisor)
        case "Swish":
            scaled = edit.op("Mul", x, attribute(node, "alpha", 1.0))
            return edit.op("Mul", x, edit.op("Sigmoid", scaled))
        case "HardSigmoid":
            return _hard_sigmoid(x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), edit)
        case "HardSwish":
            return edit.op("Mul", x, _hard_sigmoid(x, 1 / 6, 0.5, edit))
        case "Elu":
            return _elu(x, attribute(node, "alpha", 1.0), 1.0, edit)
        case "Celu":
            alpha = attribute(node, "alpha", 1.0)
            return _elu(x, alpha, 1 / alpha, edit)
        case "Selu":
            elu = _elu(x, attribute(node, "alpha", 1.6732632), 1.0, edit)
            return edit.op("Mul", elu, attribute(node, "gamma", 1.050701))
        case "LeakyRelu":
            return _leaky_relu(x, attribute(node, "alpha", 0.01), edit)
        case "PRelu":
            return _leaky_relu(x, operand(node, 1), edit)
        case "ThresholdedRelu":
            is_above = edit.op("Greater", x, attribute(node, "alpha", 1.0))
            return edit.op("Where", is_above, x, 0.0)
        case "Sign":
            is_positive = edit.op("Greater", x, 0.0)
            is_negative = edit.op("Less", x, 0.0)
            otherwise = edit.op("Where", is_negative, -1.0, 0.0)
            return edit.op("Where", is_positive, 1.0, otherwise)
        case "Div":
            divisor = operand(node, 1)
            if constant(divisor) is None:
                return None
            return edit.op("Mul", x, edit.op("Reciprocal", divisor))
        case "Reciprocal":
            root = made_by(x, "Sqrt")
            if root is not None:
                return edit.op("Pow", operand(root), -0.5)
            return edit.op("Div", 1.0, x)
        case "Tan":
            return edit.op("Div", edit.op("Sin", x), edit.op("Cos", x))
        case "Sinh":
            return _half_of_exponentials("Sub", x, edit)
        case "Cosh":
            return _half_of_exponentials("Add", x, edit)
        case "Acos":
            return edit.op("Sub", math.pi / 2, edit.op("Asin", x))
        case "Erf":
            return _erf(x, edit)
    return None


def _clip(x: ir.Value, low: ir.Value | None, high: ir.Value | None, edit: Editor) -> ir.Value:
    if low is not None:
        x = edit.op("Max", x, low)
    if high is not None:
        x = edit.op("Min", x, high)
    return x


def _power(x: ir.Value, exponent: ir.Value, edit: Editor) -> ir.Value | None:
    """An integer exponent becomes a float, and a square or a cube becomes products."""
    number = scalar(exponent)
    if number is None:
        return None
    if not is_float(exponent):
        return edit.op("Pow", x, number)
    if number == 2:
        return edit.op("Mul", x, x)
    if number == 3:
        return edit.op("Mul", x, edit.op("Mul", x, x))
    return None


def _softplus(x: ir.Value, edit: Editor) -> ir.Value:
    """relu(x) - log(sigmoid(|x|)), where the logarithm's argument lies between a half and one."""
    positive = edit.op("Relu", x)
    sigmoid = edit.op("Sigmoid", edit.op("Abs", x))
    return edit.op("Sub", positive, edit.op("Log", sigmoid))


def _hard_sigmoid(x: ir.Value, slope: float, offset: float, edit: Editor) -> ir.Value:
    line = edit.op("Add", edit.op("Mul", x, slope), offset)
    return edit.op("Clip", line, 0.0, 1.0)


def _elu(x: ir.Value, depth: float, rate: float, edit: Editor) -> ir.Value:
    """relu(x) + depth * (exp(rate * min(x, 0)) - 1)."""
    negative = edit.op("Min", x, 0.0)
    decay = edit.op("Exp", edit.op("Mul", negative, rate))
    positive = edit.op("Relu", x)
    tail = edit.op("Mul", edit.op("Sub", decay, 1.0), depth)
    return edit.op("Add", positive, tail)


def _leaky_relu(x: ir.Value, slope: ir.Value | float, edit: Editor) -> ir.Value:
    """relu(x) - slope * relu(-x)."""
    positive = edit.op("Relu", x)
    negative = edit.op("Relu", edit.op("Neg", x))
    return edit.op("Sub", positive, edit.op("Mul", negative, slope))


def _half_of_exponentials(op_type: str, x: ir.Value, edit: Editor) -> ir.Value:
    """Half of the sum or of the difference of exp(x) and exp(-x)."""
    rising = edit.op("Exp", x)
    falling = edit.op("Exp", edit.op("Neg", x))
    return edit.op("Mul", edit.op(op_type, rising, falling), 0.5)


def _erf(x: ir.Value, edit: Editor) -> ir.Value:
    x = edit.op("Clip", x, -3.5, 3.5)
    square = edit.op("Mul", x, x)
    # The polynomial is evaluated by Horner's method, from its highest coefficient down.
    series = edit.constant(np.array(_ERF_BY_TANH[-1], np.float32))
    for coefficient in reversed(_ERF_BY_TANH[:-1]):
        series = edit.op("Add", edit.op("Mul", square, series), coefficient)
    return edit.op("Tanh", edit.op("Mul", x, series))
