"""Open each model at each set of shapes, as one component."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from inlay.bundle.layout import graph_name
from inlay.bundle.manifest import Origin
from inlay.component import Component, Reference
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.encodings import Encoding
from inlay.graph.parts import is_bounded, parts_of
from inlay.graph.tensors import TensorSpec
from inlay.graph.values import (
    PASSED_THROUGH,
    is_passed_through,
    known_sizes,
    name_of,
    node_outputs,
    origin,
    original_operators,
)
from inlay.load.models.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.results import Precision
from inlay.rewrite.dequantize import ROUNDED_AT_RUN_TIME
from inlay.rewrite.fixed_inputs import fixed_arrays, parse_values
from inlay.rewrite.fold import compute_in_float32
from inlay.rewrite.frames import dequantize_cast_photos
from inlay.rewrite.given_encodings import lift_encodings
from inlay.rewrite.normalize import cut, normalize
from inlay.rewrite.shapes import Shapes, parse_shapes, refuse_unknown_names, shape_names
from inlay.tasklib.networks.tflite_reference import TfliteReference
from inlay.tflite.objects import Flatbuffer
from inlay.tflite.read import INTEGERS, SOURCE_FILE
from inlay.tflite.state import VARIABLE_OPERATORS, state_kind

MAX_GRAPHS = 64


def open_components(files: Sequence[NetworkFile], originals: Sequence[ir.Model], recipe: Recipe) -> list[Component]:
    shape_sets = parse_shapes(recipe.shape)
    values = parse_values(recipe.set, input_names(originals))
    graph_count = len(files) * len(shape_sets)
    if graph_count > MAX_GRAPHS:
        raise InputError(f"that makes {graph_count} graphs, and a bundle holds {MAX_GRAPHS}.", "build fewer")
    known_names = []
    for original in originals:
        known_names += shape_names(original.graph)
    refuse_unknown_names(shape_sets[0], dict.fromkeys(known_names))
    _refuse_unmatched_choices(recipe, originals)
    _refuse_unmatched_cuts(recipe, originals)

    components: list[Component] = []
    for file, original in zip(files, originals, strict=True):
        source = Origin(name=file.name, revision=file.revision, sha256=file.sha256(original))
        for shapes in _own_shape_sets(original.graph, shape_sets):
            name = graph_name(file.signature or file.path.stem, [component.name for component in components])
            fixed = fixed_arrays(original.graph, values, shapes)
            components.append(_open(name, file, source, original, shapes, fixed, recipe))
    return components


def input_names(models: Sequence[ir.Model]) -> list[str]:
    """The names of the inputs of all these models, each once."""
    names: list[str] = []
    for model in models:
        names.extend(map(name_of, model.graph.inputs))
    return list(dict.fromkeys(names))


def _own_shape_sets(graph: ir.Graph, shape_sets: Sequence[Shapes]) -> list[Shapes]:
    """The sets of shapes, cut down to the names that this graph has. Sets that are then equal count once."""
    distinct: list[Shapes] = []
    for shapes in shape_sets:
        own = {name: shapes[name] for name in shape_names(graph) if name in shapes}
        if own not in distinct:
            distinct.append(own)
    return distinct


def _open(
    name: str,
    file: NetworkFile,
    source: Origin,
    original: ir.Model,
    shapes: Shapes,
    fixed: dict[str, Array],
    recipe: Recipe,
) -> Component:
    tensors = _tensor_names(original)
    starts = [tensor for tensor in recipe.cut.inputs if tensor in tensors]
    ends = [tensor for tensor in recipe.cut.outputs if tensor in tensors]
    is_cut = bool(starts or ends)
    kept = {*starts, *ends, *recipe.cut.at}
    model = normalize(original, shapes, kept, fixed, parse_shapes(recipe.cut.shapes)[0])

    # The reference is taken first, so that it keeps any QuantizeLinear and DequantizeLinear nodes.
    if is_cut:
        reference_model = cut(model, starts, ends)
    else:
        reference_model = original.clone()
    compute_in_float32(reference_model)
    as_published = None
    if model.graph.meta.get(ROUNDED_AT_RUN_TIME) and not is_cut:
        # That rounding is noise which no other runtime repeats, so a bundle is held to the file without it.
        as_published = Reference(reference_model)
        reference_model = model.clone()
    encodings = {tensor: Encoding(*parameters) for tensor, parameters in lift_encodings(model.graph).items()}
    if is_cut:
        model = cut(model, starts, ends)
    graph = model.graph

    passed_through = [node.meta[PASSED_THROUGH] for node in graph if is_passed_through(node)]
    if is_cut and any(operator.code in VARIABLE_OPERATORS for operator in passed_through):
        raise InputError(
            f"the cut of {file.path.name} reads a variable, which the rest of the model may assign.",
            "build the whole model, or cut it before its first variable",
        )

    reference: Reference
    if file.is_tflite:
        needs_a_trial = bool(encodings or passed_through)
        reference = TfliteReference(reference_model, file, is_whole=not is_cut, needs_a_trial=needs_a_trial)
    else:
        reference = Reference(reference_model)

    byte_encodings = dequantize_cast_photos(graph)
    operators = original_operators(original.graph)
    component = Component(
        name,
        model,
        source,
        inputs=_specs(graph.inputs, original),
        outputs=_specs(graph.outputs, original),
        encodings=encodings,
        choices=_choices(graph, operators, recipe),
        cut_at=recipe.cut.at,
        operators=operators,
        reference=reference,
        as_published=as_published,
        parts=_output_parts(graph),
        bounded=_bounded_outputs(graph),
        fixed=fixed,
        tflite=original.meta.get(SOURCE_FILE),
        signature=file.signature,
        is_whole=not is_cut and not fixed,
        state=state_kind(passed_through),
    )
    component.add_byte_encodings(byte_encodings)
    return component


def _choices(graph: ir.Graph, operators: dict[str, str], recipe: Recipe) -> dict[str, Precision | Literal["cpu"]]:
    """What the recipe asks for each of the user's nodes that it names. A later entry overrules an earlier one."""
    choices: dict[str, Precision | Literal["cpu"]] = {}
    for choice in recipe.nodes:
        for node in graph:
            name = origin(node)
            if choice.covers(name, operators.get(name, node.op_type)):
                choices[name] = choice.precision or choice.place or "cpu"
    return choices


def _output_parts(graph: ir.Graph) -> dict[str, dict[str, Array]]:
    parts = {}
    for output in graph.outputs:
        parts[name_of(output)] = {name_of(part): places for part, places in parts_of(output).items()}
    return parts


def _bounded_outputs(graph: ir.Graph) -> set[str]:
    names: set[str] = set()
    for output in graph.outputs:
        names.update(name_of(value) for value in (output, *parts_of(output)) if is_bounded(value))
    return names


def _specs(values: Iterable[ir.Value], original: ir.Model) -> tuple[TensorSpec, ...]:
    names = signature_names(original)
    return tuple(replace(spec_of(value), signature_name=names.get(name_of(value))) for value in values)


def signature_names(model: ir.Model) -> dict[str, str]:
    """What the signature of a TFLite file calls the model's inputs and outputs, by their tensors' names."""
    file: Flatbuffer | None = model.meta.get(SOURCE_FILE)
    if file is None:
        return {}
    names: dict[str, str] = {}
    for tensors in (file.inputs, file.outputs):
        own = {tensor.name: tensor.signature_name or tensor.name for tensor in tensors}
        # Names that are repeated, or that are those of other tensors, would say nothing for sure.
        is_clear = len(set(own.values())) == len(own) and all(own.get(name, name) == name for name in own.values())
        if is_clear:
            names |= {tensor: name for tensor, name in own.items() if name != tensor}
    return names


def spec_of(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise InputError(
            f'output "{value.name}" is not a tensor of numbers.',
            "end the model before it, with outputs under [cut] in a --recipe",
        )
    sizes = known_sizes(value)
    shape = None if sizes is None else tuple(sizes)
    return TensorSpec(name_of(value), value.type.dtype.numpy().name, shape, value.meta.get(INTEGERS))


def _tensor_names(model: ir.Model) -> set[str]:
    return {name_of(value) for value in (*model.graph.inputs, *node_outputs(model.graph))}


def _refuse_unmatched_choices(recipe: Recipe, originals: Sequence[ir.Model]) -> None:
    users_nodes: list[tuple[str, str]] = []
    for model in originals:
        for graph in model.graphs():
            users_nodes.extend(original_operators(graph).items())

    for choice in recipe.nodes:
        if any(choice.covers(name, operator) for name, operator in users_nodes):
            continue
        kind = "node"
        if choice.op:
            kind = f"{choice.op} node"
        raise InputError(f'no {kind} matches "{choice.match}" of the recipe.', "see the names in `inlay check --json`")


def _refuse_unmatched_cuts(recipe: Recipe, originals: Sequence[ir.Model]) -> None:
    strays = set(parse_shapes(recipe.cut.shapes)[0]) - set(recipe.cut.inputs)
    if strays:
        raise InputError(f'[cut] gives a shape to "{min(strays)}", which is not among its inputs.', "add it to them")

    tensors: set[str] = set()
    for model in originals:
        tensors |= _tensor_names(model)
    for name in (*recipe.cut.inputs, *recipe.cut.outputs, *recipe.cut.at):
        if name not in tensors:
            cause = f'the recipe cuts at "{name}", and the model has no such tensor.'
            raise InputError(cause, _step_for_unknown_tensor(name, originals))


def _step_for_unknown_tensor(name: str, originals: Sequence[ir.Model]) -> str:
    for model in originals:
        for node in model.graph:
            if node.name == name:
                return f'that is a node; its output is "{node.outputs[0].name}"'
    return "check its spelling"
