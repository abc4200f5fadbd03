"""Bring a model to the one opset that the rules and rewrites are written for."""

import numpy as np
import onnx
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.builder import IR_VERSION, OPSET
from inlay.graph.infer import MOST_SETTING_ELEMENTS, schema_of
from inlay.graph.opsets import newest_runnable
from inlay.graph.values import attribute, constant, name_of, optional

# The converter leaves alone the nodes that are moved to this domain.
_ASIDE = "inlay.aside"
_FLATTENED_BEFORE_13 = ("Softmax", "LogSoftmax", "Hardmax")


def upgrade_opset(model: ir.Model) -> ir.Model:
    """ONNX's converter does the work, but for the operators whose meaning it would change."""
    version = model.opset_imports.get("", OPSET)
    graph = model.graph
    model.opset_imports[""] = version
    wanted = min(newest_runnable(graph), OPSET)
    if version >= wanted:
        return model

    # The converter drops the names of some nodes, which are then found again by their outputs.
    node_names = {}
    for node in graph:
        for value in node.outputs:
            node_names[value.name] = node.name
    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        if node.domain == "" and _set_aside(node, version):
            node.domain = _ASIDE
            model.opset_imports[_ASIDE] = 1
    weights = _take_out_weights(graph)
    model.ir_version = IR_VERSION

    try:
        upgraded = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), wanted))
    except Exception as error:  # The converter's errors have no common base.
        raise InputError(
            f"{graph.name} cannot be upgraded from opset {version}: {str(error).strip()[-240:]}",
            "export it again with opset 17 or later",
        ) from None
    _put_back_weights(upgraded.graph, weights)
    _restore_nodes(upgraded, node_names)
    return upgraded


def _take_out_weights(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Turn the large constants into inputs, so that they are not copied into the protobuf that the converter reads."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.size > MOST_SETTING_ELEMENTS:
            weights[name] = tensor
            graph.inputs.append(graph.initializers.pop(name))
    return weights


def _set_aside(node: ir.Node, version: int) -> bool:
    """Whether to hide the node from the converter. A node whose meaning that would change is upgraded by hand."""
    if node.op_type == "Scan" and version < 9:
        raise InputError(
            f'node "{node.name}" is a Scan of opset {version}, whose batch axis no later opset has.',
            "export the model again with opset 17 or later",
        )
    if node.op_type in ("Upsample", "Resize") and version < 11:
        _as_modern_resize(node)
        return True
    if node.op_type == "GroupNormalization" and version < 21:
        _as_instance_norm(node)
        return True
    if node.op_type in _FLATTENED_BEFORE_13 and version < 13:
        return True
    return schema_of("", node.op_type, version) is None


def _as_modern_resize(node: ir.Node) -> None:
    """Spell out the "asymmetric" positions that a Resize had before opset 11."""
    assert node.graph is not None
    scales = optional(node, 1)
    if scales is None:
        listed = np.array(node.attributes.pop("scales").value, np.float32)
        scales = ir.val(f"{node.name}/scales", const_value=ir.tensor(listed))
        node.graph.register_initializer(scales)
    known = constant(scales)
    node.op_type = "Resize"
    node.resize_inputs(3)
    node.replace_input_with(1, None)
    node.replace_input_with(2, scales)
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    shrinks = known is not None and bool((known < 1).any())
    if shrinks:
        node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
    else:
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))


def _as_instance_norm(node: ir.Node) -> None:
    """Before opset 21 there was one scale and bias a group, which is InstanceNormalization over the groups."""
    assert node.graph is not None
    grouped = np.array([0, attribute(node, "num_groups"), -1], np.int64)
    shape = ir.val(f"{node.name}/groups", const_value=ir.tensor(grouped))
    node.graph.register_initializer(shape)
    node.op_type = "InstanceNormalization"
    for name in set(node.attributes) - {"epsilon"}:
        del node.attributes[name]
    _wrap(node, ir.node("Reshape", [node.inputs[0], shape], name=f"{node.name}/group"))


def _wrap(node: ir.Node, reshape: ir.Node) -> None:
    """Let the node work on `reshape`'s output, and give its result the input's shape again."""
    assert node.graph is not None
    source = node.inputs[0]
    result = node.outputs[0]
    shape = ir.node("Shape", [source], name=f"{node.name}/shape")
    back = ir.node("Reshape", [None, shape.outputs[0]], name=f"{node.name}/back")
    result.replace_all_uses_with(back.outputs[0], replace_graph_outputs=True)
    back.outputs[0].name = result.name
    back.outputs[0].type = result.type
    back.outputs[0].shape = result.shape
    result.name = f"{result.name}/flat"
    result.shape = None
    back.replace_input_with(0, result)
    node.replace_input_with(0, reshape.outputs[0])
    for added in (reshape, shape):
        added.outputs[0].name = f"{added.name}/out"
    node.graph.insert_before(node, [reshape, shape])
    node.graph.insert_after(node, back)


def _put_back_weights(graph: ir.Graph, weights: dict[str, ir.TensorProtocol]) -> None:
    fed = [value for value in graph.inputs if value.name in weights]
    graph.inputs[:] = [value for value in graph.inputs if value.name not in weights]
    for value in fed:
        value.const_value = weights[name_of(value)]
        graph.register_initializer(value)


def _restore_nodes(model: ir.Model, names_by_output: dict[str | None, str | None]) -> None:
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        if not node.name:
            node.name = names_by_output.get(node.outputs[0].name)
        if node.domain == _ASIDE:
            node.domain = ""
            if node.op_type in _FLATTENED_BEFORE_13:
                _flatten_from_axis(node)
    model.opset_imports.pop(_ASIDE, None)


def _flatten_from_axis(node: ir.Node) -> None:
    """Before opset 13, these operators worked on all the axes from `axis` on, as if those were one."""
    axis = attribute(node, "axis", 1)
    source = node.inputs[0]
    node.attributes.add(ir.AttrInt64("axis", -1))
    if axis == -1:
        return
    if source is not None and source.shape is not None and axis == len(source.shape) - 1:
        return
    _wrap(node, ir.node("Flatten", [source], {"axis": axis}, name=f"{node.name}/flatten"))
