"""Take a model back from an opset that ONNX Runtime cannot run to one that it can, where that changes no meaning."""

from __future__ import annotations

import onnx_ir as ir

from inlay.graph.infer import schema_of
from inlay.graph.operators import is_standard
from inlay.graph.values import attribute, optional, rank

# The last in which ONNX Runtime has QuantizeLinear and DequantizeLinear, and the last that it opens at all.
NEWEST_QUANTIZED = 27
NEWEST_OPENED = 28
# ONNX Runtime has no kernel for these operators' later versions. Bernoulli is defined by one of them.
_OLDER_OPSET = 21
_RUN_ONLY_AT_THE_OLDER = {
    *("Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def newest_runnable(graph: ir.Graph) -> int:
    operators = {node.op_type for node in ir.traversal.RecursiveGraphIterator(graph)}
    return _OLDER_OPSET if operators & _RUN_ONLY_AT_THE_OLDER else NEWEST_QUANTIZED


def lower_opset(model: ir.Model) -> None:
    version = model.opset_imports.get("", 0)
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if is_standard(node)]
    for lower in range(newest_runnable(model.graph), version):
        if not any(newer_than(node, lower, version) for node in nodes):
            for node in nodes:
                older = schema_of("", node.op_type, lower)
                for name in set(node.attributes) - set(older.attributes if older else node.attributes):
                    del node.attributes[name]
            model.opset_imports[""] = lower
            return


def newer_than(node: ir.Node, opset: int, its_opset: int) -> str | None:
    """What the standard node has that `opset` lacks, if anything."""
    own, older = (schema_of("", node.op_type, each) for each in (its_opset, opset))
    if own is None or own.since_version <= opset:
        return None
    if older is None:
        return f"it is {node.op_type}"
    for name, found in node.attributes.items():
        if name in own.attributes and name not in older.attributes:
            default = own.attributes[name].default_value
            if not default.name or found.value != ir.serde.deserialize_attribute(default).value:
                return f"{name} is {found.value}"
    if extra := next(filter(None, node.inputs[older.max_input :]), None):
        return f'it reads "{extra.name}"'
    allowed = {each.type_param_str: each.allowed_type_strs for each in older.type_constraints}
    for value, formal in (
        *zip(node.inputs, older.inputs, strict=False),
        *zip(node.outputs, older.outputs, strict=False),
    ):
        if value and isinstance(value.type, ir.TensorType):
            kind = value.type.dtype.name.lower()
            if f"tensor({kind})" not in allowed.get(formal.type_str, [formal.type_str]):
                return f'"{value.name}" is {kind}'
    return _newer_meaning(node, own.since_version)


def _newer_meaning(node: ir.Node, version: int) -> str | None:
    """The forms that an operator gained with no new attribute or type."""
    first = optional(node, 0)
    if node.op_type == "Mod" and version >= 28 and not attribute(node, "fmod", 0):
        return None if first and first.dtype and first.dtype.is_integer() else "it is a Mod of floats"
    if node.op_type == "Gemm" and version >= 29 and first and first.shape is not None and rank(first) != 2:
        return f'"{first.name}" has rank {rank(first)}'
    return None
