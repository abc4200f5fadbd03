"""One sample through each stage of a stored bundle, for the commands that have neither its source nor its data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.backends.loader import LoadedComponent, as_held
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredComponent, StoredStage
from inlay.graph.operators import multiply_adds
from inlay.graph.tensors import fed_as
from inlay.load.samples.dataset import Sample, made_up_sample

# This many multiply-adds take an emulator about a minute.
_MOST_EMULATED = 2e10


class StageRun(NamedTuple):
    stage: StoredStage
    inputs: Sample
    outputs: Sample


def plausible_sample(component: StoredComponent) -> Sample:
    """A made-up sample, in the ranges that calibration saw. Masks and flags are all set."""
    random = np.random.default_rng(0)
    (sample,) = made_up_sample(component.input_specs)
    arrays = dict(sample)
    for tensor in component.inputs:
        if tensor.calibrated:
            low, high = tensor.calibrated
            is_flag = np.dtype(tensor.dtype).kind != "f" and high - low <= 1
            if is_flag:
                low = high
            drawn = random.uniform(low, high, arrays[tensor.name].shape)
            arrays[tensor.name] = np.asarray(drawn).astype(tensor.dtype)
    return arrays


def stage_runs(component: LoadedComponent, sample: Sample) -> Iterator[StageRun]:
    tensors = as_held(component.stored, sample)
    for stage, session in zip(component.stored.stages, component.stages, strict=True):
        inputs = fed_as(session.input_shapes, tensors)
        outputs = session.run(inputs)
        tensors |= outputs
        yield StageRun(stage, inputs, outputs)


def is_quick_to_emulate(bundle: Bundle) -> bool:
    work = 0
    for stage in bundle.manifest.stages:
        if stage.compiled:
            graph = ir.load(bundle.folder / stage.portable).graph
            work += sum(multiply_adds(node) for node in graph)
    return work <= _MOST_EMULATED
