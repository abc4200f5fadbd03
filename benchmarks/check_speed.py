"""Time `inlay check`: on the models given, and on transformers of 1,000 and of 10,000 nodes.

python benchmarks/check_speed.py [MODEL.onnx...]
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import inlay
import measure
from tests.support.instances import Sketch

TARGET = "snapdragon-x-elite"
TRIES = 3


def transformer(nodes: int, path: Path) -> Path:
    """As exporters write one: norms and GELU spelled out, shapes computed, and an Einsum to repair."""
    s = Sketch(0, opset=18)
    x = s.input([1, 8, 16])
    while len(s.graph) < nodes:
        centred = s.op("Sub", x, s.op("ReduceMean", x, [-1]))
        y = s.op("Div", centred, s.op("Sqrt", s.op("Add", s.op("ReduceMean", s.op("Pow", centred, 2.0), [-1]), 1e-5)))
        y = s.op("Einsum", s.op("Softmax", s.op("Einsum", y, y, equation="bic,bjc->bij")), y, equation="bij,bjc->bic")
        y = s.op("Add", s.op("MatMul", y, s.weight(16, 16)), s.weight(16))
        y = s.op("Mul", s.op("Mul", y, s.op("Add", s.op("Erf", s.op("Div", y, 2**0.5)), 1.0)), 0.5)
        shape = x.shape
        x = s.op("Add", x, s.op("Reshape", y, s.op("Shape", x)))
        x.shape = shape
    return s.save(x, path)


def least_seconds_in_process(path: Path) -> float:
    seconds = []
    for _ in range(TRIES):
        started = time.perf_counter()
        inlay.check(path, target=TARGET)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def main() -> None:
    for model in sys.argv[1:]:
        seconds = min(measure.inlay("check", model, "--target", TARGET)[1] for _ in range(TRIES))
        print(f"{model}: {seconds:.1f} s, start-up included")
    with tempfile.TemporaryDirectory() as scratch:
        small = least_seconds_in_process(transformer(1000, Path(scratch, "small.onnx")))
        large = least_seconds_in_process(transformer(10_000, Path(scratch, "large.onnx")))
    print(f"1,000 nodes: {small:.2f} s; 10,000 nodes: {large:.2f} s; {large / small:.1f} times, start-up left out")


if __name__ == "__main__":
    main()
