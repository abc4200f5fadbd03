"""The export for an i.MX 93. LiteRT and the int8 file stand in for NXP's runtime and delegate, and Vela's output."""

import re
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.pipeline.export import export
from tests.support import networks, untouched_files
from tests.support.lazy import LazyModule
from tests.support.tflite_files import saved
from tests.support.vendors import needs_micro

litert = LazyModule("ai_edge_litert.interpreter")
pytestmark = [needs_micro, pytest.mark.compiler]


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """A function that exports a build, and makes this process like the board's, in the export's folder."""

    def onto_the_board(built):
        def interpreter(path, experimental_delegates):
            assert experimental_delegates == [Path("/usr/lib/libethosu_delegate.so")]
            assert b"ethos-u" in Path(path).read_bytes()
            kernels = litert.OpResolverType.BUILTIN_REF
            return litert.Interpreter(f"{built.output}/portable/model.tflite", experimental_op_resolver_type=kernels)

        export(built.output, tmp_path / "board", "device")
        runtime = types.SimpleNamespace(Interpreter=interpreter, load_delegate=Path)
        monkeypatch.setitem(sys.modules, "tflite_runtime.interpreter", runtime)
        monkeypatch.chdir(tmp_path / "board")

    return onto_the_board


def test_the_readmes_lines_give_inlays_answer_for_a_photo(exported, tmp_path):
    (tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photos/one.png")
    model = networks.saved(networks.small_cnn, tmp_path)
    built = networks.build(model, target="imx93", precision="w8a8", calibration=tmp_path / "photos")
    exported(built)

    readme = Path("README.md").read_text()
    assert 'input 0: "x0", int8 [1, 16, 16, 3]' in readme
    names = {"pixels": pixels[None]}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    (found,) = names["run"](eval(re.search(r"its real numbers are `(.*?)`", readme)[1], names))

    photo = Preprocessing().array(Image.fromarray(pixels), TensorSpec("x0", "float32", (1, 3, 16, 16)))
    (expected,) = inlay.Session(built.output).run({"x0": photo[None]}).values()
    np.testing.assert_allclose(found, expected, atol=0.01 * np.ptp(expected))


@pytest.mark.slow
def test_its_test_passes_with_state_and_fails_for_another_input(exported, tmp_path, capsys):
    exported(networks.build(saved(untouched_files.streaming, tmp_path), target="imx93", precision="w8a8"))
    test = Path("model_model_test.py")
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(test))
    assert capsys.readouterr().out.startswith("PASS")

    before, digits, after = re.split(r'(?<=INPUTS = \[\n    ")(\w+)', test.read_text())
    test.write_text(before + "7f" * (len(digits) // 2) + after)
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(test))
    assert capsys.readouterr().out.startswith("FAIL")
