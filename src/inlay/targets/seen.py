"""A node's real numbers, as a rule reports them."""

import onnx_ir as ir

from inlay.graph.operators import pad_amounts, windows
from inlay.graph.resize import resize_modes
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, dims, operand, operands


def window_numbers(node: ir.Node) -> str:
    axes = windows(node)
    parts = {
        "input": [axis.size for axis in axes],
        "kernel": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes] if is_dilated(node) else [],
        "pads": [*(axis.before for axis in axes), *(axis.after for axis in axes)],
    }
    listed = ", ".join(f"{name} {spelled(numbers)}" for name, numbers in parts.items() if numbers)
    return f"it has {listed}" + (", and ceil_mode" if attribute(node, "ceil_mode", 0) else "")


def is_dilated(node: ir.Node) -> bool:
    return any(dilation > 1 for dilation in attribute(node, "dilations", ()))


def resize_numbers(node: ir.Node) -> str:
    mode, positions, rounding = resize_modes(node)
    how = f"{mode}, {positions}" + (f", {rounding}" if mode == "nearest" else "")
    return f"it is {how}, from {spelled(dims(operand(node)))} to {spelled(dims(node.outputs[0]))}"


def pad_numbers(node: ir.Node) -> str:
    amounts = ", ".join(f"{before}+{after}" for before, after in pad_amounts(node) or [])
    return f"{spelled(dims(operand(node)))} gets {attribute(node, 'mode', 'constant')} padding of [{amounts}]"


def shapes(node: ir.Node) -> str:
    return f"it reads {' and '.join(spelled(dims(value)) for value in operands(node)[:2])}"
