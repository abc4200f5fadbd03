"""What ONNX Runtime runs is not refused for breaking the standard."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

import inlay
from inlay.graph.closeness import sqnr_db

# A shape that is computed hides a tensor's rank from ONNX Runtime, which then checks nothing until it runs.
SIGNAL_OF_TWO_AXES = """
    spectrum (float[1, n] x) => (float[1, f, 9, 2] y) {
        hidden = Compress <axis = 0> (shape, both)
        signal = Reshape (x, hidden)
        y = STFT (signal, step, window)
    }
"""


def spectrum():
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 20]>' + SIGNAL_OF_TWO_AXES)
    constants = {"shape": [1, -1], "both": [True, True], "step": 8, "window": np.hanning(16).astype(np.float32)}
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), name))
    return model


@pytest.mark.compiler
def test_a_signal_of_two_axes(tmp_path):
    onnx.save(spectrum(), tmp_path / "model.onnx")
    x = np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)
    (expected,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    built = inlay.build(tmp_path / "model.onnx", target="x-elite", shape="n=64", output=tmp_path / "bundle")
    assert built.placement.fallbacks == ()
    with inlay.Session(built.output, on="cpu") as session:
        assert sqnr_db(session.run({"x": x})["y"], expected) > 50
