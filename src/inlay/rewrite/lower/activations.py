"""Rare functions of one tensor become common ones, in forms whose middle values stay small enough to quantize."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, constant, is_float, made_by, operand, optional, scalar
from inlay.rewrite.editor import Editor, Replacement

_ERF_BY_TANH = (1.1281233, 0.10414446, -0.0018154839)  # a least-squares fit, within 5e-5 of erf


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    op = edit.op
    if node.op_type == "Neg" and x.dtype is not None and not is_float(x):
        return op("Sub", np.zeros((), x.dtype.numpy()), x)
    if node.op_type == "Pow" and (exponent := scalar(node.inputs[1])) is not None and is_float(x):
        if exponent in (2, 3) and is_float(operand(node, 1)):
            return op("Mul", x, x if exponent == 2 else op("Mul", x, x))
        return None if is_float(operand(node, 1)) else op("Pow", x, exponent)
    if not is_float(x) and node.op_type != "Clip":
        return None
    match node.op_type:
        case "Sigmoid":
            return op("Add", op("Mul", op("Tanh", op("Mul", x, 0.5)), 0.5), 0.5)
        case "Softplus":
            return _softplus(x, edit)
        case "Mish":
            return op("Mul", x, op("Tanh", _softplus(x, edit)))
        case "Softsign":
            return op("Div", x, op("Add", op("Abs", x), 1.0))
        case "Swish":
            return op("Mul", x, op("Sigmoid", op("Mul", x, attribute(node, "alpha", 1.0))))
        case "HardSigmoid":
            return _hard_sigmoid(x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), edit)
        case "HardSwish":
            return op("Mul", x, _hard_sigmoid(x, 1 / 6, 0.5, edit))
        case "Elu":
            return _elu(x, attribute(node, "alpha", 1.0), 1.0, edit)
        case "Celu":
            return _elu(x, attribute(node, "alpha", 1.0), 1 / attribute(node, "alpha", 1.0), edit)
        case "Selu":
            return op(
                "Mul", _elu(x, attribute(node, "alpha", 1.6732632), 1.0, edit), attribute(node, "gamma", 1.050701)
            )
        case "LeakyRelu" | "PRelu":
            slope = optional(node, 1) or attribute(node, "alpha", 0.01)
            return op("Sub", op("Relu", x), op("Mul", op("Relu", op("Neg", x)), slope))
        case "ThresholdedRelu":
            return op("Where", op("Greater", x, attribute(node, "alpha", 1.0)), x, 0.0)
        case "Sign":
            return op("Where", op("Greater", x, 0.0), 1.0, op("Where", op("Less", x, 0.0), -1.0, 0.0))
        case "Clip":
            x = x if optional(node, 1) is None else op("Max", x, optional(node, 1))
            return x if optional(node, 2) is None else op("Min", x, optional(node, 2))
        case "Div":
            return None if constant(node.inputs[1]) is None else op("Mul", x, op("Reciprocal", node.inputs[1]))
        case "Reciprocal":
            root = made_by(x, "Sqrt")
            return op("Pow", operand(root), -0.5) if root else op("Div", 1.0, x)
        case "Tan":
            return op("Div", op("Sin", x), op("Cos", x))
        case "Sinh" | "Cosh":
            return op("Mul", op("Sub" if node.op_type == "Sinh" else "Add", op("Exp", x), op("Exp", op("Neg", x))), 0.5)
        case "Acos":
            return op("Sub", math.pi / 2, op("Asin", x))
        case "Erf":
            return _erf(x, edit)
    return None


def _softplus(x: ir.Value, edit: Editor) -> ir.Value:
    """relu(x) - log(sigmoid(|x|)), where the logarithm's argument lies between a half and one."""
    return edit.op("Sub", edit.op("Relu", x), edit.op("Log", edit.op("Sigmoid", edit.op("Abs", x))))


def _hard_sigmoid(x: ir.Value, slope: float, offset: float, edit: Editor) -> ir.Value:
    return edit.op("Clip", edit.op("Add", edit.op("Mul", x, slope), offset), 0.0, 1.0)


def _elu(x: ir.Value, depth: float, rate: float, edit: Editor) -> ir.Value:
    decay = edit.op("Exp", edit.op("Mul", edit.op("Min", x, 0.0), rate))
    return edit.op("Add", edit.op("Relu", x), edit.op("Mul", edit.op("Sub", decay, 1.0), depth))


def _erf(x: ir.Value, edit: Editor) -> ir.Value:
    x = edit.op("Clip", x, -3.5, 3.5)
    square = edit.op("Mul", x, x)
    series = edit.constant(np.array(_ERF_BY_TANH[-1], np.float32))
    for coefficient in _ERF_BY_TANH[-2::-1]:
        series = edit.op("Add", edit.op("Mul", square, series), coefficient)
    return edit.op("Tanh", edit.op("Mul", x, series))
