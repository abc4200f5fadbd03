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

# A model with state is run this often on the same input, so that the later outputs show whether the state is kept.
_RUNS_WITH_STATE = 3
# This many steps are allowed for the NPU's rounding, which nothing here can try.
_LEEWAY_STEPS = 2


@dataclass(frozen=True)
class ExpectedOutput:
    c_type: str
    # This holds the values of all the runs.
    content: bytes
    # The tolerance is in the tensor's own numbers.
    tolerance: float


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
    inputs = session.stored_inputs(fed_as(session.input_shapes, sample))
    runs = _RUNS_WITH_STATE if component.state else 1
    expected = [session.run_stored(inputs) for _ in range(runs)]

    file, _ = load_for_the_cpu(bundle.folder / component.stages[0].portable)
    steps = _LEEWAY_STEPS
    if has_tflm():
        (on_tflm,) = run_on_tflm([TflmJob.of(file, [inputs] * runs)])
        if on_tflm.outputs:
            steps += math.ceil(steps_apart(on_tflm.outputs, expected, file))

    outputs = []
    for index, tensor in enumerate(file.outputs):
        values = np.stack([run[index] for run in expected])
        tolerance = 0.0
        if not tensor.holds_indices:
            tolerance = steps * step_of(tensor, values)
        outputs.append(ExpectedOutput(c_type(tensor.dtype), values.tobytes(), tolerance))
    return BoardVector(runs, [array.tobytes() for array in inputs], outputs)
