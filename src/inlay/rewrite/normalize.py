"""The first rewrites of every model, whatever the chip: one opset, fixed shapes, and nothing constant left to do."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.builder import CONTRIB_DOMAIN, IR_VERSION
from inlay.graph.extract import ancestors, extract
from inlay.graph.unsigned_weights import make_weights_unsigned
from inlay.graph.values import KEPT, ORIGIN, is_static, is_used, name_of, node_outputs
from inlay.rewrite.editor import remove_dead, unique_name
from inlay.rewrite.fixed_inputs import fix_inputs
from inlay.rewrite.fold import compute_in_float32, fold_constants
from inlay.rewrite.opset import upgrade_opset
from inlay.rewrite.shapes import Shapes, fix_shapes


def normalize(
    model: ir.Model,
    shapes: Shapes,
    kept: Collection[str] = (),
    fixed: Mapping[str, Array] | None = None,
    inner_shapes: Shapes | None = None,
) -> ir.Model:
    """A normalized copy of the model, on the same weights.

    The `kept` tensors keep their names, and the `fixed` inputs become constants. `inner_shapes` are for the tensors
    at which the model is about to be cut.
    """
    users_nodes = {name_of(node) for node in model.graph}
    model = model.clone()
    fix_inputs(model.graph, fixed or {})
    fix_shapes(model.graph, shapes)
    model = upgrade_opset(model)
    model.ir_version = IR_VERSION
    compute_in_float32(model)

    graph = model.graph
    _give_each_output_a_node(graph)
    for node in graph:
        _standardize(graph, node)
        for value in node.outputs:
            value.meta[KEPT] = value.name in kept

    remove_dead(graph, graph)
    fold_constants(graph, inner_shapes or {})
    # An integer product that is left has no float form, and so the bundle will run it on some CPU.
    if make_weights_unsigned(model):
        fold_constants(graph, inner_shapes or {})
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]
    for node in graph:
        node.meta.setdefault(ORIGIN, _origin_by_name(name_of(node), users_nodes))
    return model


def _standardize(graph: ir.Graph, node: ir.Node) -> None:
    if not node.name:
        node.name = unique_name(graph, node.op_type)
    # ONNX Runtime's own forms of these date from before the standard ones had 16 bits.
    if node.domain == CONTRIB_DOMAIN and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        node.domain = ""
    # A recurrent layer may leave out its first output, which the later steps take for granted.
    if not node.outputs[0].name:
        node.outputs[0].name = unique_name(graph, f"{node.name}/unused")


def _origin_by_name(name: str, users_nodes: Collection[str]) -> str:
    """A node that was added for one of the user's is named "users_node/more". Any other is its own origin."""
    prefix = name
    while prefix:
        if prefix in users_nodes:
            return prefix
        prefix, _, _ = prefix.rpartition("/")
    return name


def _give_each_output_a_node(graph: ir.Graph) -> None:
    for index, value in enumerate(list(graph.outputs)):
        if value.const_value is not None:
            name = value.name
            value.name = unique_name(graph, f"{value.name}/constant")
            copy = ir.node("Identity", [value], outputs=[ir.Value(name=name)], name=unique_name(graph, "Identity"))
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]


def cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """The part of a normalized model that lies between these tensors. Either side defaults to the model's own."""
    graph = model.graph
    values = {name_of(value): value for value in (*graph.inputs, *node_outputs(graph))}
    for name in (*inputs, *outputs):
        if name not in values:
            raise InputError(f'"{name}" is a constant, so {graph.name} cannot be cut there.', "choose another tensor")
        if name in inputs and not is_static(values[name]):
            raise InputError(
                f'"{name}" has no fixed shape, so {graph.name} cannot start there.',
                f'give it one under [cut], as shapes = {{ "{name}" = [1, 192, 64] }}',
            )

    starts = {values[name] for name in inputs}
    if outputs:
        ends = [values[name] for name in outputs]
    else:
        ends = list(graph.outputs)
    needed = ancestors(ends, stop_at=starts)
    if not needed or any(value.producer() not in needed for value in ends):
        raise InputError(f"the cut leaves nothing to compute for an output of {graph.name}.", "move the cut")

    nodes = [node for node in graph if node in needed]
    part = extract(nodes, graph.name or "", ends)
    for value in node_outputs(part.graph):
        if value.name:
            value.meta[KEPT] = values[value.name].meta.get(KEPT)
    return part
