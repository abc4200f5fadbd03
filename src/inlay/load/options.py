"""The options of a build. Each is declared once: its flag, its keyword of `inlay.build` and its key in a recipe follow.

A task names the model of those that it takes, and may derive one that has options of its own.
"""

import fnmatch
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    StrictBool,
    StrictInt,
    model_validator,
)

from inlay.graph.tensors import FrameFormat
from inlay.load.media.preprocessing import Preprocessing
from inlay.results import Precision


@dataclass(frozen=True)
class Flag:
    """How the command line takes an option. One that has no flag is given only in a recipe."""

    type: Any
    metavar: str | None
    help: str
    # A switch whose default depends on the model can be turned off too.
    has_opposite: bool = False


def _as_list(given: object) -> object:
    if isinstance(given, list | tuple):
        return given
    return [given]


def _as_texts(given: object) -> object:
    if isinstance(given, str):
        return [given]
    return given


def _as_assignments(given: object) -> object:
    """Turn a table of names and numbers into what `--shape` and `--set` take."""
    if not isinstance(given, dict):
        return _as_texts(given)
    assignments = []
    for name, numbers in given.items():
        if not isinstance(numbers, list | tuple):
            numbers = [numbers]
        assignments.append(f"{name}={','.join(map(str, numbers))}")
    return assignments


def _as_viewed(given: object) -> object:
    """Preprocessing that the user describes takes a transparent photo as a viewer shows it."""
    if isinstance(given, dict):
        return {"transparency": "on_white", **given}
    return given


OneOrMoreStrings = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
_Assignments = Annotated[tuple[str, ...], BeforeValidator(_as_assignments)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NodeChoice(Table):
    match: str = "*"
    op: str | None = None
    precision: Precision | None = None
    place: Literal["cpu"] | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if (self.precision is None) == (self.place is None):
            raise ValueError('it needs either a precision, or place = "cpu"')
        return self

    def covers(self, name: str, op_type: str) -> bool:
        if self.op is not None and self.op != op_type:
            return False
        return name == self.match or fnmatch.fnmatchcase(name, self.match)


class Cut(Table):
    inputs: OneOrMoreStrings = ()
    outputs: OneOrMoreStrings = ()
    at: OneOrMoreStrings = ()
    # These are for any of the `inputs` whose shape the model does not give.
    shapes: _Assignments = ()


DetectorLayout = Literal["yolov5", "yolov8", "end-to-end"]
_Share = Annotated[FiniteFloat, Field(gt=0, le=1)]


class Detector(Table):
    """How a YOLO's output is read. What is left out comes from its file, its shape, or Ultralytics' predictor."""

    layout: DetectorLayout | None = None
    units: Literal["pixels", "fractions"] | None = None
    # These are the count of the keypoints, and of the numbers that each has.
    keypoints: tuple[PositiveInt, Literal[2, 3]] | None = None
    # An answer has the boxes from this score up.
    score: _Share | None = None
    # A box is dropped if its IoU with a better one of its label is over this.
    iou: _Share | None = None
    most_boxes: Annotated[StrictInt, Field(gt=0, le=10_000)] | None = None


_PRECISION = Flag(
    str,
    "NAME",
    "Bits of the weights and the activations: w8a8, w8a16 or fp16. "
    "A language model takes w4a16, or w8a16 (fp16 on the GPU).  [default: auto]",
)
_CALIBRATION = Flag(
    list[Path],
    "PATH",
    "Real inputs, from which the ranges are measured: an .npz, a folder of photos, recordings or arrays, "
    "a text file, or an input_list.txt. For a language model, text or JSONL.",
)
_MIN_SQNR = Flag(float, "DB", "The SQNR that --precision auto must reach.  [default: the task's measure, or 30]")
_SHAPE = Flag(list[str], "NAME=1,3,224,224", "The shape of a dynamic input, or the size of a named dimension.")
_SET = Flag(list[str], "INPUT=VALUE", "Fix an input, which becomes a constant.")
_SIGNATURE = Flag(list[str], "NAME", "Of a TFLite file's signatures, one to build.  [default: all]")
_PIXELS = Flag(FrameFormat, None, "Take a camera's bytes, channels last, and let the NPU convert and normalize them.")
_CONTEXT_LENGTH = Flag(
    list[int],
    "N",
    "Tokens of prompt and answer together, or of an encoder's text. Repeat it to list shorter, faster lengths.  "
    "[default: 1024; for an encoder 32, 128 and up to 512]",
)
_ADAPTER = Flag(str, "PATH", "A LoRA adapter to merge: its folder, or its hub name.")
_BACKEND = Flag(Literal["npu", "gpu"], None, "Which of the chip's processors runs it.  [default: npu]")
_BITS_PER_WEIGHT = Flag(float, "X", "The average for w4a16 on the NPU, from 4 to 8.  [default: 4.6]")
_PREFILL_LENGTH = Flag(int, "N", "Tokens of the prompt read at a time.  [default: 64 to 256, by size]")
_DRAFT_LENGTH = Flag(int, "N", "Guessed tokens checked in one step; 0 for none.  [default: 32 on the NPU]")
_PHOTOS = Flag(
    bool, None, "Whether a model that sees photos gets its encoder.  [default: yes, but for Gemma 3]", has_opposite=True
)
_ONE_CONTEXT = Flag(bool, None, "Add no shorter, faster contexts to a language model's long --context-length.")


class TaskOptions(Table):
    """Every task takes these."""

    precision: Annotated[str, _PRECISION] = "auto"
    calibration: Annotated[OneOrMoreStrings, _CALIBRATION] = ()

    @classmethod
    def of(cls, recipe: BaseModel) -> Self:
        """The options of this model among all those of a recipe."""
        return cls.model_construct(**{name: getattr(recipe, name) for name in cls.model_fields})


class NodeOptions(TaskOptions):
    """For graphs that are placed node by node."""

    nodes: tuple[NodeChoice, ...] = ()


class NetworkOptions(NodeOptions):
    """For a graph of the user's own."""

    min_sqnr: Annotated[FiniteFloat | None, _MIN_SQNR] = None
    shape: Annotated[_Assignments, _SHAPE] = ()
    set: Annotated[_Assignments, _SET] = ()
    signature: Annotated[OneOrMoreStrings, _SIGNATURE] = ()
    images: Annotated[Preprocessing | None, BeforeValidator(_as_viewed)] = None
    pixels: Annotated[FrameFormat | None, _PIXELS] = None
    cut: Cut = Cut()


class LabelOptions(NetworkOptions):
    """For a model of photos whose answers have labels."""

    # These are the labels in the model's order, or the name of a file that has one on each line.
    labels: tuple[str, ...] | str = ()


class DetectorOptions(LabelOptions):
    detector: Detector | None = None


class LengthOptions(TaskOptions):
    """For a model that reads tokens."""

    context_length: Annotated[tuple[StrictInt, ...], BeforeValidator(_as_list), _CONTEXT_LENGTH] = ()


class TextNetworkOptions(LengthOptions, NetworkOptions):
    """For a graph of the user's own that reads tokens."""


class DecoderOptions(LengthOptions):
    adapter: Annotated[str | None, _ADAPTER] = None
    adapter_revision: str | None = None
    backend: Annotated[str, _BACKEND] = "npu"
    bits_per_weight: Annotated[FiniteFloat | None, _BITS_PER_WEIGHT] = None
    prefill_length: Annotated[StrictInt | None, _PREFILL_LENGTH] = None
    draft_length: Annotated[StrictInt | None, _DRAFT_LENGTH] = None
    one_context: Annotated[StrictBool, _ONE_CONTEXT] = False
    photos: Annotated[StrictBool | None, _PHOTOS] = None
