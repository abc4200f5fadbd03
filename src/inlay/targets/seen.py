"""A node's real numbers, as a rule reports them."""

import onnx_ir as ir

from inlay.graph.operators import pad_amounts, windows
from inlay.graph.resize import resize_modes
from inlay.graph.tensors import spelled
from inlay.graph.values import attribute, dims, operand, operands


def window_numbers(node: ir.Node) -> str:
    numbers: dict[str, list[int]] = {"input": [], "kernel": [], "strides": [], "dilations": [], "pads": []}
    pads_after = []
    for window in windows(node):
        numbers["input"].append(window.size)
        numbers["kernel"].append(window.kernel)
        numbers["strides"].append(window.stride)
        if is_dilated(node):
            numbers["dilations"].append(window.dilation)
        numbers["pads"].append(window.before)
        pads_after.append(window.after)
    numbers["pads"] += pads_after

    parts = [f"{name} {spelled(values)}" for name, values in numbers.items() if values]
    description = f"it has {', '.join(parts)}"
    if attribute(node, "ceil_mode", 0):
        description += ", and ceil_mode"
    return description


def is_dilated(node: ir.Node) -> bool:
    return any(dilation > 1 for dilation in attribute(node, "dilations", ()))


def resize_numbers(node: ir.Node) -> str:
    mode, positions, rounding = resize_modes(node)
    how = f"{mode}, {positions}"
    if mode == "nearest":
        how += f", {rounding}"
    return f"it is {how}, from {spelled(dims(operand(node)))} to {spelled(dims(node.outputs[0]))}"


def pad_numbers(node: ir.Node) -> str:
    shape = spelled(dims(operand(node)))
    mode = attribute(node, "mode", "constant")
    amounts = ", ".join(f"{before}+{after}" for before, after in pad_amounts(node) or [])
    return f"{shape} gets {mode} padding of [{amounts}]"


def shapes(node: ir.Node) -> str:
    first_two = [spelled(dims(value)) for value in operands(node)[:2]]
    return f"it reads {' and '.join(first_two)}"
