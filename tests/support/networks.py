"""Small ONNX models, and a short way to build and score them."""

import numpy as np
import onnx_ir as ir

import inlay
from inlay.backends.qnn import provider
from tests.support.instances import Sketch

BEST_PLACE = "emulator" if provider.has_emulator() else "cpu"


def saved(make, folder, name="model", seed=0, opset=23, samples=8):
    """`make` takes a Sketch and returns its outputs. The samples are written beside the model."""
    sketch = Sketch(seed, opset, samples)
    return sketch.save(make(sketch), folder / f"{name}.onnx")


def build(model, **options):
    defaults = {"target": "x-elite", "output": model.with_name("bundle"), "precision": "w8a16"}
    return inlay.build(model, **{"calibration": model.with_suffix(".npz"), **defaults, **options})


def worst_sqnr(built, samples=None, on=BEST_PLACE):
    return min(score.sqnr_db for score in inlay.verify(built.output, input=samples, on=on).outputs)


def all_samples(model):
    with np.load(model.with_suffix(".npz")) as stored:
        return [dict(zip(stored, arrays, strict=True)) for arrays in zip(*stored.values(), strict=True)]


def first_sample(model):
    return all_samples(model)[0]


def with_dynamic_axes(path, *axes):
    """Name the sizes of the model's first input, and forget all other shapes."""
    model = ir.load(path)
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    model.graph.inputs[0].shape = ir.Shape(axes)
    ir.save(model, path)
    return path


def small_cnn(s):
    y = s.op("Relu", s.op("Conv", s.input([1, 3, 16, 16]), s.weight(8, 3, 3, 3), s.weight(8), pads=[1] * 4))
    y = s.op("Relu", s.op("Conv", y, s.weight(8, 8, 3, 3, spread=0.2), s.weight(8), strides=[2, 2]))
    return s.op("Gemm", s.op("Flatten", s.op("GlobalAveragePool", y)), s.weight(8, 10), s.weight(10))


def perceptron(s, rows=4, width=64):
    first, bias, second = s.weight(width, width, spread=0.1), s.weight(width), s.weight(width, width, spread=0.1)
    return s.op("MatMul", s.op("Relu", s.op("Add", s.op("MatMul", s.input([rows, width]), first), bias)), second)


def with_cpu_middle(s):
    """NPU work on both sides of an operator that the HTP lacks, and a rank-6 Transpose that can be repaired."""
    y = s.op("MatMul", s.input([4, 16]), s.weight(16, 16))
    y = s.op("Reshape", s.op("Transpose", s.op("Reshape", y, [2] * 6), perm=[0, 2, 1, 4, 3, 5]), [4, 16])
    return s.op("MatMul", s.op("Asinh", y), s.weight(16, 8))
