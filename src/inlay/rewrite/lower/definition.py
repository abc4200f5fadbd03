"""Replace an operator by the function with which the ONNX standard defines it."""

from typing import Any

import onnx
import onnx_ir as ir

from inlay.graph.infer import schema_of
from inlay.graph.values import attributes, subgraphs
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    opset = edit.graph.opset_imports[""]
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None:
        return None
    function = _function_for(node, schema, opset)
    if len(function) == 0:
        return None
    for step in function:
        if any(subgraphs(step)):
            return None

    settings = _default_attributes(schema) | attributes(node)
    # Each tensor of the function has here the tensor of the graph that stands for it.
    in_graph: dict[ir.Value | None, ir.Value | None] = dict(zip(function.inputs, node.inputs, strict=False))
    for step in function:
        inputs = [in_graph.get(value) for value in step.inputs]
        outputs = edit.multi_op(step.op_type, len(step.outputs), *inputs, **_resolved_attributes(step, settings))
        in_graph.update(zip(step.outputs, outputs, strict=True))
    return [in_graph[value] for value in function.outputs]


def _function_for(node: ir.Node, schema: Any, opset: int) -> ir.Function:
    """The standard's definition of the node. It is empty if there is none."""
    proto = onnx.FunctionProto()
    if schema.has_context_dependent_function:
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        version = max(known for known in schema.context_dependent_function_opset_versions if known <= opset)
        serialized = ir.serde.serialize_node(node).SerializeToString()
        proto.ParseFromString(schema.get_context_dependent_function_with_opset_version(version, serialized, types))
    elif schema.has_function:
        proto.ParseFromString(schema.get_function_with_opset_version(opset))
    # The body may not make an optional output that the node leaves out.
    del proto.output[len(node.outputs) :]
    return ir.serde.deserialize_function(proto)


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return ir.serde.serialize_value(value).type


def _default_attributes(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    defaults = {}
    for name, declared in schema.attributes.items():
        if declared.default_value.name:
            defaults[name] = ir.serde.deserialize_attribute(declared.default_value).value
    return defaults


def _resolved_attributes(step: ir.Node, settings: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a node of the function, which may refer to those of the node that is being replaced."""
    resolved = {}
    for name, found in step.attributes.items():
        if found.ref_attr_name:
            resolved[name] = settings.get(found.ref_attr_name)
        else:
            resolved[name] = found.value
    return resolved
