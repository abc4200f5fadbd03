"""Take a model back from an opset that ONNX Runtime cannot run to one that it can, where that changes no meaning."""

from __future__ import annotations

import math
import re

import onnx
import onnx_ir as ir

from inlay.graph.infer import schema_of
from inlay.graph.operators import is_standard
from inlay.graph.values import attribute, constant, optional, rank

# This is the last opset in which ONNX Runtime has QuantizeLinear and DequantizeLinear.
NEWEST_QUANTIZED = 27
# This is the last opset that ONNX Runtime opens at all.
NEWEST_OPENED = 28
# A schema does not show every change of meaning. `_newer_meaning` has those of the opsets up to this one.
NEWEST_KNOWN = 29
# ONNX Runtime has no kernel for these operators' later versions. Bernoulli is defined by one of them.
_OLDER_OPSET = 21
_RUN_ONLY_AT_THE_OLDER = {
    *("Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}

_OLDER_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}
_FLOAT8_WITHOUT_INFINITY = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)


def newest_runnable(graph: ir.Graph) -> int:
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if node.op_type in _RUN_ONLY_AT_THE_OLDER:
            return _OLDER_OPSET
    return NEWEST_QUANTIZED


def lower_opset(model: ir.Model) -> None:
    """Lower the model's opset as far towards the newest runnable one as its nodes allow."""
    version = model.opset_imports.get("", 0)
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if is_standard(node)]
    for opset in range(newest_runnable(model.graph), version):
        if any(newer_than(node, opset, version) for node in nodes):
            continue
        for node in nodes:
            _drop_newer_attributes(node, opset)
        model.opset_imports[""] = opset
        return


def _drop_newer_attributes(node: ir.Node, opset: int) -> None:
    schema = schema_of("", node.op_type, opset)
    if schema is None:
        return
    for name in set(node.attributes) - set(schema.attributes):
        del node.attributes[name]


def newer_than(node: ir.Node, opset: int, its_opset: int) -> str | None:
    """What the standard node has that `opset` lacks, if anything."""
    if its_opset > max(onnx.defs.onnx_opset_version(), opset):
        return f"Inlay does not know what opset {its_opset} has changed"
    own = schema_of("", node.op_type, its_opset)
    older = schema_of("", node.op_type, opset)
    if own is None or own.since_version <= opset:
        return None
    if older is None:
        return f"it is {node.op_type}"
    if own.since_version > NEWEST_KNOWN:
        return f"Inlay does not know what opset {own.since_version} has changed in it"
    undone = range(opset + 1, own.since_version + 1)
    return _newer_attribute(node, own, older) or _newer_operand(node, older) or _newer_meaning(node, undone)


def _newer_attribute(node: ir.Node, own: onnx.defs.OpSchema, older: onnx.defs.OpSchema) -> str | None:
    for name, formal in own.attributes.items():
        given = node.attributes.get(name)
        older_formal = older.attributes.get(name)
        if given is None:
            if older_formal is not None and _default(older_formal) != _default(formal):
                return f"{name} has a new default"
        elif older_formal is None:
            if given.value != _default(formal) and not _is_the_older_hamming(node):
                return f"{name} is {given.value}"
        elif given.type == ir.AttributeType.STRING:
            # A schema lists the values of a string only in the attribute's description.
            word = re.compile(rf"\b{re.escape(str(given.value))}\b")
            if word.search(formal.description) and not word.search(older_formal.description):
                return f"{name} is {given.value}"
    return None


def _default(formal: onnx.defs.OpSchema.Attribute) -> object:
    if not formal.default_value.name:
        return None
    return ir.serde.deserialize_attribute(formal.default_value).value


def _newer_operand(node: ir.Node, older: onnx.defs.OpSchema) -> str | None:
    for value in node.inputs[older.max_input :]:
        if value is not None:
            return f'it reads "{value.name}"'
    for value in node.outputs[older.max_output :]:
        if value.name:
            return f'it gives "{value.name}"'
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in older.type_constraints}
    inputs = zip(node.inputs, older.inputs, strict=False)
    outputs = zip(node.outputs, older.outputs, strict=False)
    for value, formal in (*inputs, *outputs):
        if value and isinstance(value.type, ir.TensorType):
            kind = value.type.dtype.name.lower()
            if f"tensor({kind})" not in allowed.get(formal.type_str, [formal.type_str]):
                return f'"{value.name}" is {kind}'
    return None


def _newer_meaning(node: ir.Node, undone: range) -> str | None:
    """What the `undone` opsets changed in an operator, with no new attribute or type to show it."""
    first = optional(node, 0)
    match node.op_type:
        case "Cast" | "CastLike" if 24 in undone:
            result = attribute(node, "to", node.outputs[0].dtype)
            if result in _FLOAT8_WITHOUT_INFINITY and attribute(node, "saturate", 1):
                return "it saturates an infinity"
        case "BitShift" if 28 in undone:
            shifts = constant(optional(node, 1))
            if shifts is None or (shifts >= 8 * shifts.itemsize).any():
                return "it may shift by more bits than its type has"
        case "Mod" if 28 in undone:
            is_integer = first is not None and first.dtype is not None and first.dtype.is_integer()
            if not attribute(node, "fmod", 0) and not is_integer:
                return "it is a Mod of floats"
        case "Gemm" if 29 in undone:
            if first and first.shape is not None and rank(first) != 2:
                return f'"{first.name}" has rank {rank(first)}'
        case "HammingWindow" if 29 in undone:
            if not _is_the_older_hamming(node):
                return "its window has other coefficients"
        case "MeanVarianceNormalization" if 29 in undone:
            if "axes" in node.attributes and not node.attributes["axes"].value:
                return "axes is empty"
    return None


def _is_the_older_hamming(node: ir.Node) -> bool:
    """Whether it spells out the coefficients that were fixed before opset 29, which are not its defaults."""
    if node.op_type != "HammingWindow":
        return False
    return all(math.isclose(attribute(node, name, 0.0), value, rel_tol=1e-6) for name, value in _OLDER_HAMMING.items())
