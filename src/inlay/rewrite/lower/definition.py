"""Replace an operator by the function with which the ONNX standard defines it."""

from typing import Any

import onnx
import onnx_ir as ir

from inlay.graph.infer import schema_of
from inlay.graph.values import attributes, subgraphs
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    opset = edit.graph.opset_imports[""]
    schema: Any = schema_of(node.domain, node.op_type, opset)
    if schema is None:
        return None
    proto = onnx.FunctionProto()
    if schema.has_context_dependent_function:
        types = [(ir.serde.serialize_value(v).type if v else onnx.TypeProto()).SerializeToString() for v in node.inputs]
        version = max(each for each in schema.context_dependent_function_opset_versions if each <= opset)
        serialized = ir.serde.serialize_node(node).SerializeToString()
        proto.ParseFromString(schema.get_context_dependent_function_with_opset_version(version, serialized, types))
    elif schema.has_function:
        proto.ParseFromString(schema.get_function_with_opset_version(opset))
    del proto.output[len(node.outputs) :]  # The body may not make an optional output that the node leaves out.
    function = ir.serde.deserialize_function(proto)
    if not len(function) or any(any(subgraphs(step)) for step in function):
        return None
    defaults = {
        name: ir.serde.deserialize_attribute(declared.default_value).value
        for name, declared in schema.attributes.items()
        if declared.default_value.name
    }
    settings = defaults | attributes(node)
    made: dict[ir.Value | None, ir.Value | None] = dict(zip(function.inputs, node.inputs, strict=False))
    for step in function:
        given = {
            name: settings.get(a.ref_attr_name) if a.ref_attr_name else a.value for name, a in step.attributes.items()
        }
        outputs = edit.multi_op(step.op_type, len(step.outputs), *map(made.get, step.inputs), **given)
        made |= zip(step.outputs, outputs, strict=True)
    return [made[value] for value in function.outputs]
