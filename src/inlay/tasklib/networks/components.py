"""Open each model at each set of shapes, as one component."""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.bundle.layout import graph_name
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.encodings import Encoding
from inlay.graph.parts import is_squashed, parts_of
from inlay.graph.tensors import TensorSpec
from inlay.graph.values import PASSED_THROUGH, is_passed_through, name_of, origin, original_operators
from inlay.load.models.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.program import Component, Reference
from inlay.rewrite.fixed_inputs import fixed_arrays, parse_values
from inlay.rewrite.fold import compute_in_float32
from inlay.rewrite.given_encodings import lift_encodings
from inlay.rewrite.normalize import cut, normalize
from inlay.rewrite.shapes import Shapes, parse_shapes, refuse_unknown_names, shape_names
from inlay.tasklib.networks.tflite_reference import TfliteReference
from inlay.tflite.read import INTEGERS, SOURCE_FILE
from inlay.tflite.state import VARIABLE_OPERATORS, state_kind

MAX_GRAPHS = 64


def open_components(files: Sequence[NetworkFile], originals: Sequence[ir.Model], recipe: Recipe) -> list[Component]:
    sets = parse_shapes(recipe.shape)
    values = parse_values(
        recipe.set, dict.fromkeys(name_of(each) for model in originals for each in model.graph.inputs)
    )
    if len(files) * len(sets) > MAX_GRAPHS:
        raise InputError(f"that makes {len(files) * len(sets)} graphs, and a bundle holds {MAX_GRAPHS}.", "build fewer")
    refuse_unknown_names(sets[0], dict.fromkeys(name for model in originals for name in shape_names(model.graph)))
    _refuse_unmatched(recipe, originals)
    components: list[Component] = []
    for file, original in zip(files, originals, strict=True):
        source = Origin(name=file.name, revision=file.revision, sha256=file.sha256(original))
        own = [{name: shapes[name] for name in shape_names(original.graph) if name in shapes} for shapes in sets]
        for shapes in (each for index, each in enumerate(own) if each not in own[:index]):
            name = graph_name(file.path.stem, [component.name for component in components])
            fixed = fixed_arrays(original.graph, values, shapes)
            components.append(_open(name, file, source, original, shapes, fixed, recipe))
    return components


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
    starts, ends = ([each for each in side if each in tensors] for side in (recipe.cut.inputs, recipe.cut.outputs))
    model = normalize(original, shapes, {*starts, *ends, *recipe.cut.at}, fixed, parse_shapes(recipe.cut.shapes)[0])
    is_cut = bool(starts or ends)
    reference = cut(model, starts, ends) if is_cut else original.clone()
    compute_in_float32(reference)
    given = {tensor: Encoding(*parameters) for tensor, parameters in lift_encodings(model.graph).items()}
    model = cut(model, starts, ends) if is_cut else model
    graph = model.graph
    operators = original_operators(original.graph)
    choices = {
        origin(node): choice.precision or choice.place or "cpu"
        for choice in recipe.nodes
        for node in graph
        if choice.covers(origin(node), operators.get(origin(node), node.op_type))
    }
    untouched = [node.meta[PASSED_THROUGH] for node in graph if is_passed_through(node)]
    if is_cut and any(operator.code in VARIABLE_OPERATORS for operator in untouched):
        raise InputError(
            f"the cut of {file.path.name} reads a variable, which the rest of the model may assign.",
            "build the whole model, or cut it before its first variable",
        )
    needs_a_trial = bool(given or untouched)
    return Component(
        name,
        model,
        source,
        inputs=tuple(map(spec_of, graph.inputs)),
        outputs=tuple(map(spec_of, graph.outputs)),
        encodings=given,
        choices=choices,
        cut_at=recipe.cut.at,
        operators=operators,
        reference=TfliteReference(reference, file.path, not is_cut, needs_a_trial)
        if file.is_tflite
        else Reference(reference),
        parts={
            name_of(value): {name_of(part): where for part, where in parts_of(value).items()} for value in graph.outputs
        },
        squashed={name_of(value) for value in graph.outputs if is_squashed(value)},
        fixed=fixed,
        tflite=original.meta.get(SOURCE_FILE),
        is_whole=not is_cut and not fixed,
        state=state_kind(untouched),
    )


def spec_of(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise InputError(
            f'output "{value.name}" is not a tensor of numbers.',
            "end the model before it, with outputs under [cut] in a --recipe",
        )
    shape = None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape)
    return TensorSpec(name_of(value), value.type.dtype.numpy().name, shape, value.meta.get(INTEGERS))


def _tensor_names(model: ir.Model) -> set[str]:
    return {name_of(value) for value in (*model.graph.inputs, *(each for node in model.graph for each in node.outputs))}


def _refuse_unmatched(recipe: Recipe, originals: Sequence[ir.Model]) -> None:
    nodes = [node for model in originals for node in model.graph]
    users = [each for model in originals for graph in model.graphs() for each in original_operators(graph).items()]
    for choice in recipe.nodes:
        if not any(choice.covers(*each) for each in users):
            kind = f"{choice.op} node" if choice.op else "node"
            raise InputError(
                f'no {kind} matches "{choice.match}" of the recipe.', "see the names in `inlay check --json`"
            )
    if strays := set(parse_shapes(recipe.cut.shapes)[0]) - set(recipe.cut.inputs):
        raise InputError(f'[cut] gives a shape to "{min(strays)}", which is not among its inputs.', "add it to them")
    tensors = set().union(*map(_tensor_names, originals))
    for name in (*recipe.cut.inputs, *recipe.cut.outputs, *recipe.cut.at):
        if name not in tensors:
            node = next((node for node in nodes if node.name == name), None)
            next_step = f'that is a node; its output is "{node.outputs[0].name}"' if node else "check its spelling"
            raise InputError(f'the recipe cuts at "{name}", and the model has no such tensor.', next_step)
