"""Make single operators, and pairs of them, at odd sizes and with random attributes."""

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import IR_VERSION, OPSET
from inlay.graph.cpu import CpuModel
from inlay.graph.infer import infer_types

SIZES = (1, 2, 3, 5, 7, 8, 9, 13, 14, 17, 24, 33)
SAMPLES = 3
MAKERS = {}


class Sketch:
    """A graph in the making, with samples for its inputs."""

    def __init__(self, seed, opset=OPSET, count=SAMPLES):
        self.rng = np.random.default_rng(seed)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="sketch")
        self.samples, self.count = {}, count

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, *ranks, least=1):
        count = self.pick(*(ranks or (1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5, 5, 6)))
        sizes = [size for size in SIZES if least <= size <= max(least + 2, {5: 7, 6: 3}.get(count, 33))]
        shape = [self.pick(*sizes) for _ in range(count)]
        if count >= 4:
            shape[0] = self.pick(1, 1, 2)
        if np.prod(shape) < 8:
            shape[-1] = 9
        return shape

    def image(self, *ranks):
        spatial = self.pick(*(ranks or (3, 4, 4, 4, 5))) - 2
        sizes = (5, 7, 8) if spatial == 3 else (7, 8, 9, 12, 13, 14, 17, 24)
        return self.input([self.pick(1, 1, 2), self.pick(1, 3, 4, 6, 9), *(self.pick(*sizes) for _ in range(spatial))])

    def input(self, shape=None, dtype=np.float32, low=None, high=None):
        shape, name = self.shape() if shape is None else list(shape), f"x{len(self.samples)}"
        size = (self.count, *shape)
        if dtype == np.float32:
            array = self.rng.normal(size=size) if low is None else self.rng.uniform(low, high, size)
        else:
            array = self.rng.integers(low or 0, high or (2 if dtype == np.bool_ else 10), size)
        self.samples[name] = array.astype(dtype)
        self.graph.inputs.append(ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), shape))
        return self.graph.inputs[-1]

    def weight(self, *shape, mean=0.0, spread=0.5):
        return self.rng.normal(mean, spread, shape).astype(np.float32)

    def value(self, given):
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 and not isinstance(given, np.ndarray) else array
        value = ir.val(f"c{len(self.graph.initializers)}", const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        return value

    def op(self, op_type, *inputs, outputs=1, domain="", **attributes):
        name = f"{op_type}{len(self.graph)}"
        values = [ir.Value(name=f"{name}_{index}") for index in range(outputs)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.graph.append(ir.node(op_type, map(self.value, inputs), given, outputs=values, name=name, domain=domain))
        self.graph.opset_imports.setdefault(domain, 1)
        infer_types(self.graph[-1])
        return values[0] if outputs == 1 else values

    def model(self, outputs):
        self.graph.outputs[:] = [outputs] if isinstance(outputs, ir.Value) else outputs
        return ir.Model(self.graph, ir_version=IR_VERSION)

    def save(self, outputs, path):
        ir.save(self.model(outputs), path)
        np.savez(path.with_suffix(".npz"), **self.samples)
        return path


def run(model, samples):
    """Each output over all the samples, by ONNX Runtime."""
    runner = CpuModel(model.clone(), threads=1)
    runs = [runner.run({name: np.asarray(array[index]) for name, array in samples.items()}) for index in range(SAMPLES)]
    return [np.stack(arrays) for arrays in zip(*(each.values() for each in runs), strict=True)]


def instance(kind, seed):
    """A model and its samples. A draw that ONNX or ONNX Runtime rejects is drawn again."""
    for attempt in range(50):
        sketch = Sketch([seed, attempt, *kind.encode()])
        try:
            model = sketch.model(MAKERS[kind](sketch, kind))
            outputs = run(model, sketch.samples)
        except (ValueError, IndexError) as error:
            last = error
            continue
        shapes = zip(outputs, model.graph.outputs, strict=True)
        if all(array.size and np.isfinite(array).all() and value.shape == array.shape[1:] for array, value in shapes):
            return model, sketch.samples
        last = "empty, not finite, or not of the inferred shape"
    raise AssertionError(f"no valid {kind}: {last}")


def makes(kinds):
    def register(maker):
        MAKERS.update(dict.fromkeys(kinds.split(), maker))
        return maker

    return register
