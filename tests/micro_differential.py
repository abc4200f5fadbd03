"""Write drawn graphs as int8 TFLite. Hold their values to the float graph's, and the rules to Vela's placement."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from differential import sqnr
from inlay.backends.litert_session import LiteRtSession
from inlay.bundle.manifest import Int8File
from inlay.graph.tensors import fed_as
from inlay.load.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples
from inlay.pipeline.micro import int8_file
from inlay.pipeline.micro.compile import compile_file
from inlay.pipeline.network.plans import Plan, calibrate
from inlay.pipeline.network.variants import open_variants
from instances import SAMPLES, run


@dataclass
class Written:
    plan: Plan
    record: Int8File
    path: object


def one_by_one(samples):
    return [{name: np.asarray(array[index]) for name, array in samples.items()} for index in range(SAMPLES)]


def written(model, samples, target, folder, *, repaired=True):
    """None if int8 TFLite cannot hold it. Unless `repaired`, it keeps every form that the file can."""
    ir.save(model, source := folder / "drawn.onnx")
    (variant,) = open_variants([NetworkFile("drawn", source)], Recipe())
    wishes = variant.wishes(("w8a8",))
    variant.rewrite(target, wishes, sparingly=not repaired)
    plan = Plan(variant, target, wishes, ())
    plan.decide()
    if int8_file.unwritable(plan):
        return None
    calibrate([plan], {variant.name: Samples("drawn", SAMPLES, lambda: iter(one_by_one(samples)))})
    path = folder / "drawn.tflite"
    return Written(plan, int8_file.write_int8_file(plan, int8_file.quantize(plan, target), path), path)


def on_litert(path, samples, channels_last=()):
    session = LiteRtSession(path.name, path.read_bytes(), channels_last)
    runs = [session.run(fed_as(session.input_shapes, sample)) for sample in one_by_one(samples)]
    return [np.stack(arrays) for arrays in zip(*(each.values() for each in runs), strict=True)]


def sqnr_on_litert(file, model, samples):
    expected = run(model, samples)
    ours = on_litert(file.path, samples, file.record.channels_last)
    assert all(
        mine.shape == theirs.shape or theirs.ndim not in range(2, 6)
        for mine, theirs in zip(ours, expected, strict=True)
    )
    return sqnr([mine.reshape(theirs.shape) for mine, theirs in zip(ours, expected, strict=True)], expected)


def both_verdicts(file, target):
    """The nodes that the rules leave on the CPU, and those that Vela does, each with the reason."""
    unplaced = file.record.model_copy(update={"fallbacks": ()})
    compiled = compile_file(file.path, file.path.with_stem("compiled"), unplaced, target)
    return tuple({each.name: each.reason for each in record.fallbacks} for record in (file.record, compiled))
