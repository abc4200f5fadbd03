"""`--pixels`: a bundle that takes a camera's frames, and a reference that prepares them on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from inlay.component import Component, Reference
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.opaque import Completer
from inlay.graph.tensors import FrameFormat, TensorSpec
from inlay.load.media.frames import LUMA, frame_shape, rgb_levels
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.rewrite.editor import unique_name
from inlay.rewrite.frames import take_frames
from inlay.tasklib.networks.photos import SET_OTHER_IMAGES, preprocessing_of_the_model
from inlay.tasklib.program import Program

_Prepare = Callable[[Mapping[str, Array]], dict[str, Array]]


class _Preparing(Completer):
    def __init__(self, prepare: _Prepare, then: Completer) -> None:
        self._prepare = prepare
        self._then = then

    def __call__(self, sample: Mapping[str, Array]) -> dict[str, Array]:
        return self._then(self._prepare(sample))

    def reset(self) -> None:
        self._then.reset()


@dataclass
class FrameReference(Reference):
    """The user's model, after a conversion that owes nothing to the nodes that do it on the NPU."""

    original: Reference
    # It adds the model's own input to a sample that has a frame.
    prepare: _Prepare

    def open(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        run = self.original.open()
        return lambda sample: run(self.prepare(sample))

    def runnable(self, model: ir.Model, fixed: Mapping[str, Array]) -> tuple[ir.Model, Completer]:
        runnable, complete = self.original.runnable(model, fixed)
        return runnable, _Preparing(self.prepare, complete)


def with_frames(program: Program) -> None:
    """Let each component take frames, if the recipe asks for that."""
    frame_format = program.recipe.pixels
    if frame_format is None:
        return
    settled = set()
    for component in program.components:
        _require_a_photo(component, frame_format)
        settled.add(program.recipe.images or preprocessing_of_the_model(component))
    if len(settled) > 1:
        raise InputError("the models prepare their photos differently.", "build each by itself")
    (preprocessing,) = settled
    if not program.recipe.images and preprocessing.basis != "stated":
        described = preprocessing.describe(program.components[0].inputs[0])
        program.warnings.append(f"Frames are read as {described}. {SET_OTHER_IMAGES}")
    program.recipe = program.recipe.model_copy(update={"images": preprocessing})
    for component in program.components:
        _take_frames(component, frame_format, preprocessing)


def _require_a_photo(component: Component, frame_format: FrameFormat) -> None:
    inputs = component.inputs
    if len(inputs) != 1 or not Preprocessing().takes_one_photo(inputs[0]):
        raise InputError(
            f"--pixels is for a model of one photo, and {component.file_name} takes {', '.join(map(str, inputs))}.",
            "leave it out",
        )
    _, _, height, width = image_sizes(inputs[0])
    if frame_format == "nv12" and (height % 2 or width % 2):
        raise InputError(
            f"NV12 has an even width and height, and {component.file_name} takes {width}x{height}.",
            "use --pixels rgb8 or bgr8",
        )


def _take_frames(component: Component, frame_format: FrameFormat, preprocessing: Preprocessing) -> None:
    (photo,) = component.inputs
    graph = component.model.graph
    _, colours, height, width = image_sizes(photo)
    frame = TensorSpec(
        unique_name(graph, "frame"), "uint8", frame_shape(frame_format, height, width), frame=frame_format
    )

    def prepare(sample: Mapping[str, Array]) -> dict[str, Array]:
        if photo.name in sample:
            return dict(sample)
        levels = rgb_levels(sample[frame.name][0], frame_format)
        if colours == 1:
            levels = levels @ LUMA[:, None]
        return {**sample, photo.name: preprocessing.of_levels(levels, photo)[None]}

    encodings = take_frames(graph, photo, frame, preprocessing, component.encodings)
    component.add_byte_encodings(encodings)
    assert component.reference is not None
    component.reference = FrameReference(component.reference.model, component.reference, prepare)
    if component.as_published:
        component.as_published = FrameReference(component.as_published.model, component.as_published, prepare)
    component.input_before_frames = photo
    component.inputs = (frame,)
    component.is_whole = False
