"""Open each model at each set of shapes, and rewrite it for a chip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from inlay.backends.litert_session import LiteRtSession
from inlay.backends.litert_trial import require_runnable
from inlay.bundle.layout import graph_name
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.tensors import TensorSpec
from inlay.graph.values import KEPT, name_of, origin, reads, users_operators
from inlay.load.network import NetworkFile, open_network
from inlay.load.recipe import Recipe
from inlay.place.verdicts import Wishes
from inlay.quantize.encodings import Encoding
from inlay.results import Precision
from inlay.rewrite.driver import History, rewrite_for
from inlay.rewrite.flat_edges import flatten_edges
from inlay.rewrite.fold import compute_in_float32
from inlay.rewrite.given_encodings import lift_encodings
from inlay.rewrite.masks import Mask, tame_masks
from inlay.rewrite.normalize import cut, normalize
from inlay.rewrite.shapes import Shapes, parse_shapes, refuse_unknown_names, shape_names
from inlay.targets import Chip, Hexagon
from inlay.targets.rules import most_axes
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.read import INTEGERS, as_reference

MAX_GRAPHS = 64


@dataclass
class Variant:
    """One model at one set of shapes."""

    name: str
    file: NetworkFile
    original: ir.Model
    reference: ir.Model  # what results are held to: the file's own graph, unless the recipe cuts it
    model: ir.Model
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    given: dict[str, Encoding]
    choices: dict[str, Precision | Literal["cpu"]]
    is_cut: bool
    history: History = field(default_factory=History)
    masks: list[Mask] = field(default_factory=list)

    def wishes(self, default: tuple[Precision, ...]) -> Wishes:
        return Wishes(default, self.choices)

    def open_reference(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        """A whole TFLite file runs on LiteRT, so that the reference owes nothing to how Inlay reads it."""
        if self.file.is_tflite and not self.is_cut:
            name, content = self.file.path.name, to_bytes(as_reference(load(self.file.path)))
            if self.given:
                require_runnable(name, content)
            return LiteRtSession(name, content).run
        return CpuModel(self.reference.clone()).run

    def rewrite(self, target: Chip, wishes: Wishes, *, sparingly: bool = False) -> None:
        graph = self.model.graph
        flatten_edges(graph, most_axes(target))
        for node in graph:  # No fusion may join nodes that the recipe tells apart.
            for value in reads(node):
                if (maker := value.producer()) and wishes(maker) != wishes(node):
                    value.meta[KEPT] = True
        # Any change to an int8 model that stays int8 could change its bits.
        sparingly |= bool(self.given) and not isinstance(target, Hexagon)
        rewrite_for(graph, target, wishes, self.history, sparingly=sparingly)
        self.masks = tame_masks(graph)
        if self.masks:
            self.history.counts["masks"] = len(self.masks)
        rewrite_for(graph, target, wishes, self.history, rounds=1, sparingly=sparingly)


def open_variants(files: Sequence[NetworkFile], recipe: Recipe) -> list[Variant]:
    originals, sets = [open_network(file) for file in files], parse_shapes(recipe.shape)
    if len(files) * len(sets) > MAX_GRAPHS:
        raise InputError(f"that makes {len(files) * len(sets)} graphs, and a bundle holds {MAX_GRAPHS}.", "build fewer")
    refuse_unknown_names(sets[0], dict.fromkeys(name for model in originals for name in shape_names(model.graph)))
    _refuse_unmatched(recipe, originals)
    variants: list[Variant] = []
    for file, original in zip(files, originals, strict=True):
        own = [{name: shapes[name] for name in shape_names(original.graph) if name in shapes} for shapes in sets]
        for shapes in (each for index, each in enumerate(own) if each not in own[:index]):
            name = graph_name(file.path.stem, [variant.name for variant in variants])
            variants.append(_open(name, file, original, shapes, recipe))
    return variants


def _open(name: str, file: NetworkFile, original: ir.Model, shapes: Shapes, recipe: Recipe) -> Variant:
    tensors = _tensor_names(original)
    starts, ends = ([each for each in side if each in tensors] for side in (recipe.cut.inputs, recipe.cut.outputs))
    model = normalize(original, shapes, {*starts, *ends, *recipe.cut.at})
    is_cut = bool(starts or ends)
    reference = cut(model, starts, ends) if is_cut else original.clone()
    compute_in_float32(reference)
    given = {tensor: Encoding(*parameters) for tensor, parameters in lift_encodings(model.graph).items()}
    model = cut(model, starts, ends) if is_cut else model
    graph, operators = model.graph, users_operators(original.graph)
    choices = {
        origin(node): choice.precision or choice.place or "cpu"
        for choice in recipe.nodes
        for node in graph
        if choice.covers(origin(node), operators.get(origin(node), node.op_type))
    }
    inputs, outputs = (tuple(map(_spec, side)) for side in (graph.inputs, graph.outputs))
    return Variant(name, file, original, reference, model, inputs, outputs, given, choices, is_cut)


def _spec(value: ir.Value) -> TensorSpec:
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
    users = [each for model in originals for each in users_operators(model.graph).items()]
    for choice in recipe.nodes:
        if not any(choice.covers(*each) for each in users):
            kind = f"{choice.op} node" if choice.op else "node"
            raise InputError(
                f'no {kind} matches "{choice.match}" of the recipe.', "see the names in `inlay check --json`"
            )
    tensors = set().union(*map(_tensor_names, originals))
    for name in (*recipe.cut.inputs, *recipe.cut.outputs, *recipe.cut.at):
        if name not in tensors:
            node = next((node for node in nodes if node.name == name), None)
            next_step = f'that is a node; its output is "{node.outputs[0].name}"' if node else "check its spelling"
            raise InputError(f'the recipe cuts at "{name}", and the model has no such tensor.', next_step)
