"""Gather what a head needs to know of a model."""

from pathlib import Path

import onnx_ir as ir

from inlay.component import Component
from inlay.errors import InputError
from inlay.files import read_text
from inlay.graph.arrays import Array
from inlay.graph.operators import RESHAPES
from inlay.graph.values import axis_of, dims, is_float, made_by, name_of, operand
from inlay.load.media.images import made_up_photo
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.opened import Found, Opened
from inlay.load.models.pretrained import Pretrained
from inlay.load.options import Detector
from inlay.tasklib.prediction.described import Described, LastStep, PhotoGraph
from inlay.tasklib.program import Program
from inlay.tflite.detection import detection_operator


def describe(model: Found, opened: Opened, program: Program) -> Described:
    """A file of labels that the recipe names becomes the list itself, so that the bundle's recipe needs no file."""
    recipe = program.recipe
    if isinstance(recipe.labels, str):
        recipe = recipe.model_copy(update={"labels": _read_labels(Path(recipe.labels).expanduser())})
        program.recipe = recipe

    published = None
    labels = opened.about.labels
    if isinstance(model, Pretrained):
        published = model
        labels = model.labels or labels
    if recipe.labels:
        labels = dict(enumerate(recipe.labels))

    component = program.components[0]
    photo_graph = None
    if recipe.images:
        photo_graph = _photo_graph(component, recipe.images)
    outputs = {spec.name: spec.shape or () for spec in component.outputs}
    detector = _overridden(opened.detector, recipe.detector)
    return Described(model.name, published, outputs, labels, program.warnings, program.files, photo_graph, detector)


def _read_labels(path: Path) -> tuple[str, ...]:
    labels = tuple(line.strip() for line in read_text(path).rstrip().splitlines())
    if not labels:
        raise InputError(f"{path} has no labels.", "write one on each line, in the model's order")
    return labels


def _overridden(stated: Detector | None, given: Detector | None) -> Detector | None:
    if stated is None or given is None:
        return given or stated
    return stated.model_copy(update=given.model_dump(exclude_none=True))


def _photo_graph(component: Component, images: Preprocessing) -> PhotoGraph:
    spec = component.inputs[0]

    def trial_outputs() -> dict[str, Array]:
        return component.open_reference()({spec.name: images.array(made_up_photo(), spec)[None]})

    detection = None
    if component.tflite and component.is_whole:
        detection = detection_operator(component.tflite)
    last_steps = {name_of(value): _last_step(value) for value in component.model.graph.outputs}
    return PhotoGraph(spec, last_steps, trial_outputs, detection)


def _last_step(output: ir.Value) -> LastStep:
    value = output
    while step := made_by(value, "Cast", "DequantizeLinear", "QuantizeLinear", "Transpose", *RESHAPES):
        value = operand(step)
    node = value.producer()
    if node is None:
        return LastStep("", gives_integers=not is_float(output))
    if node.op_type == "ArgMax":
        return LastStep(node.op_type, gives_integers=True, choices=dims(operand(node))[axis_of(node, 0)])
    return LastStep(node.op_type, gives_integers=not is_float(output))
