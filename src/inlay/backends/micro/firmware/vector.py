"""The inputs that the board's test feeds, and the outputs that it expects."""

import math
from dataclasses import dataclass

import numpy as np

from inlay.backends.micro.firmware.header import c_type
from inlay.backends.micro.linked_file import load_for_the_cpu
from inlay.backends.micro.loader import open_int8_file
from inlay.backends.micro.tflm_runs import TflmJob, run_on_tflm, step_of, steps_apart
from inlay.backends.tflite_runtimes.session import has_tflm
from inlay.bundle.folder import Bundle
from inlay.graph.tensors import fed_as
from inlay.load.samples.dataset import Sample

_RUNS_WITH_STATE = 3  # on the same input, so that the later outputs show whether state is kept
_LEEWAY_STEPS = 2  # for the NPU's rounding, which nothing here can try


@dataclass(frozen=True)
class ExpectedOutput:
    c_type: str
    content: bytes  # of all the runs
    tolerance: float  # in the tensor's own numbers


@dataclass(frozen=True)
class BoardVector:
    runs: int
    inputs: list[bytes]
    outputs: list[ExpectedOutput]


def vector_for(bundle: Bundle, name: str, sample: Sample) -> BoardVector:
    """The board may differ from the reference kernels by as much as TensorFlow Lite Micro does here, and a little."""
    component = bundle.manifest.components[name]
    bundle.check_files("portable")
    session = open_int8_file(bundle.folder, component)
    feeds = [session.stored_inputs(fed_as(session.input_shapes, sample))] * (_RUNS_WITH_STATE if component.state else 1)
    expected = list(map(session.run_stored, feeds))
    file, _ = load_for_the_cpu(bundle.folder / component.stages[0].portable)
    steps = _LEEWAY_STEPS
    if has_tflm() and (outputs := run_on_tflm([TflmJob.of(file, feeds)])[0].outputs):
        steps += math.ceil(steps_apart(outputs, expected, file))
    found = []
    for tensor, arrays in zip(file.outputs, map(np.stack, zip(*expected, strict=True)), strict=True):
        step = 0 if tensor.holds_indices else step_of(tensor, arrays)
        found.append(ExpectedOutput(c_type(tensor.dtype), arrays.tobytes(), steps * step))
    return BoardVector(len(feeds), [array.tobytes() for array in feeds[0]], found)
