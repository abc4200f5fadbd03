"""Write drawn graphs as int8 TFLite. Hold their values to the float graph's and to TensorFlow Lite Micro's, and the
rules to Vela's placement."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from inlay.backends.micro.int8_file import write_int8_file
from inlay.backends.micro.linked_file import load_for_the_cpu
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.tflm_runs import TflmJob, run_on_tflm, steps_apart
from inlay.backends.registry import toolchain_for
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.graph.tensors import fed_as
from inlay.load.models.network import NetworkFile, open_network
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Samples
from inlay.place.plan import Plan
from inlay.place.verdicts import PrecisionRequests
from inlay.quantize.calibrate import calibrate
from inlay.results import Placement
from inlay.rewrite.driver import rewrite_graph
from inlay.tasklib.networks.components import open_components
from tests.support.differential import sqnr
from tests.support.instances import SAMPLES, run


@dataclass
class DrawnFile:
    plan: Plan
    layout: Int8Layout
    placement: Placement
    path: object


def one_by_one(samples):
    return [{name: np.asarray(array[index]) for name, array in samples.items()} for index in range(SAMPLES)]


def written(model, samples, target, folder, *, repaired=True, precision="w8a8"):
    """None if int8 TFLite cannot hold it. Unless `repaired`, it keeps every form that the file can."""
    ir.save(model, source := folder / "drawn.onnx")
    file = NetworkFile("drawn", source)
    (component,) = open_components([file], [open_network(file)], Recipe())
    toolchain = toolchain_for(target)
    requests = PrecisionRequests((precision,))
    history = rewrite_graph(component.model.graph, toolchain.rules, requests, sparingly=not repaired)
    plan = Plan(component, toolchain.rules, requests, history)
    plan.decide()
    if plan.fallbacks("unwritable"):
        return None
    component.samples = Samples("drawn", SAMPLES, lambda: iter(one_by_one(samples)))
    calibrate([plan])
    path = folder / "drawn.tflite"
    file = write_int8_file(plan, toolchain.policy, path)
    return DrawnFile(plan, file.layout, file.placement, path)


def on_litert(path, samples, channels_last=()):
    session = LiteRtSession(path.name, path.read_bytes(), channels_last)
    runs = [session.run(fed_as(session.input_shapes, sample)) for sample in one_by_one(samples)]
    return [np.stack(arrays) for arrays in zip(*(each.values() for each in runs), strict=True)]


def sqnr_on_litert(file, model, samples):
    expected = run(model, samples)
    ours = on_litert(file.path, samples, file.layout.channels_last)
    assert all(
        mine.shape == theirs.shape or theirs.ndim not in range(2, 6)
        for mine, theirs in zip(ours, expected, strict=True)
    )
    return sqnr([mine.reshape(theirs.shape) for mine, theirs in zip(ours, expected, strict=True)], expected)


def both_verdicts(file, target):
    """The nodes that the rules leave on the CPU, and those that Vela does, each with the reason."""
    unplaced = replace(file.placement, fallbacks=())
    linked = toolchain_for(target).compile_file(file.path, file.path.with_stem("compiled"), file.layout, unplaced)
    return tuple({each.name: each.reason for each in own.placement.fallbacks} for own in (file, linked))


class TflmTrials:
    """Collects files, and runs them all on TensorFlow Lite Micro in one child process."""

    def __init__(self):
        self._trials = []

    def add(self, label, path, samples, channels_last=()):
        session = LiteRtSession(path.name, path.read_bytes(), channels_last)
        feeds = [session.stored_inputs(fed_as(session.input_shapes, sample)) for sample in one_by_one(samples)]
        file, _ = load_for_the_cpu(path)
        self._trials.append((label, file, feeds, list(map(session.run_stored, feeds))))

    def steps(self):
        """By label, the steps of 8 bits from LiteRT, or else the complaint."""
        results = run_on_tflm([TflmJob.of(file, feeds) for _, file, feeds, _ in self._trials])
        return {
            label: steps_apart(result.outputs, expected, file) if result.outputs else result.complaint
            for (label, file, _, expected), result in zip(self._trials, results, strict=True)
        }
