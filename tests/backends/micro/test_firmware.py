"""The firmware kit: compiled for a Cortex-M55, and where TensorFlow Lite Micro's source is at hand, run on QEMU's."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.pipeline.export import export
from inlay.tflite.tflm_kernels import CUSTOM_METHODS, QUANTIZED_TYPES, resolver_method
from tests.support import networks, untouched_files
from tests.support.cortex_m55 import (
    compile_kit,
    link_with_stand_ins,
    needs_arm_gcc,
    needs_qemu,
    needs_source,
    run_on_the_board,
)
from tests.support.tflite_files import DRAFTS, classifier, saved
from tests.support.vendors import needs_micro

pytestmark = needs_micro
METHODS = ["AddEthosU", *CUSTOM_METHODS.values(), *(resolver_method(code, is_custom=False) for code in QUANTIZED_TYPES)]


def kit_of(make, target, folder, precision=None):
    built = networks.build(saved(make, folder), target=target, precision=precision)
    export(built.output, folder / "kit", "device")
    return built, folder / "kit"


@pytest.mark.slow
@needs_arm_gcc
@pytest.mark.parametrize(("make", "precision"), [(untouched_files.streaming, "w8a16"), (untouched_files.loop, None)])
def test_the_kit_compiles_for_a_cortex_m55(make, precision, tmp_path):
    built, kit = kit_of(make, "ethos-u55-128", tmp_path, precision)
    assert [path.name for path in compile_kit(kit, METHODS)] == ["model_model.o", "model_model_test.o"]
    header = (kit / "model_model.h").read_text()
    arena, variables = (
        int(re.search(rf"#define MODEL_MODEL_{name} (\d+)", header)[1]) for name in ("ARENA_BYTES", "VARIABLES")
    )
    assert built.estimate.arena_bytes < arena < built.estimate.arena_bytes + 1100
    assert variables == (make is untouched_files.streaming)
    assert ("AddLess()" in header) == (make is untouched_files.loop)  # which is in a subgraph
    assert "FAST_MEMORY" not in header


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@needs_arm_gcc
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("target", ["ethos-u85-256", "ethos-u65-256"])
def test_with_too_little_fast_memory_the_kit_does_not_compile_and_its_test_fails(target, tmp_path, capfd):
    built, kit = kit_of(classifier, target, tmp_path, "w8a8")
    needed = int(re.search(r"#define MODEL_MODEL_FAST_MEMORY_BYTES (\d+)", (kit / "model_model.h").read_text())[1])
    assert needed == built.estimate.sram_bytes  # That is from Vela's own summary.

    for flags in ([], [f"-DETHOSU_FAST_MEMORY_SIZE={needed - 1}"]):
        with pytest.raises(subprocess.CalledProcessError):
            compile_kit(kit, METHODS, flags)
        assert f"Too little fast memory: give ethosu_init() {needed} bytes" in capfd.readouterr().err
    enough = [f"-DETHOSU_FAST_MEMORY_SIZE={needed}"]
    compile_kit(kit, METHODS, enough)

    # The macro is only a promise, so the test asks the driver.
    program = link_with_stand_ins(kit, enough)
    for address, size, given in ((0, 0, 0), (0, needed, 0), (4096, needed - 1, needed - 1)):
        done = subprocess.run([program, str(address), str(size)], capture_output=True, text=True)
        failure = f"FAIL: ethosu_init() was given {given} bytes of fast memory, and MODEL_MODEL_FAST_MEMORY_BYTES is"
        assert (done.returncode, done.stdout) == (1, f"{failure} {needed}")
    done = subprocess.run([program, "4096", str(needed)], capture_output=True, text=True)
    assert done.stdout == "FAIL: the tensors could not be allocated"  # The stand-ins end there.


@pytest.mark.slow
@needs_arm_gcc
@needs_source
@needs_qemu
@pytest.mark.parametrize(
    "make", [classifier, DRAFTS["EXP"], untouched_files.streaming, untouched_files.loop, untouched_files.detector]
)
def test_its_test_passes_on_a_cortex_m55_and_fails_for_another_input(make, tmp_path):
    """An uncompiled bundle runs wholly on the CPU, as QEMU has no NPU."""
    _, kit = kit_of(make, "imxrt700", tmp_path)
    status, printed = run_on_the_board(kit)
    assert (status, printed[:4]) == (0, "PASS")
    source = kit / "model_model_test.cc"
    before, inputs, after = re.split(r"(?<=kInput0\[\] = \{)([^}]*)", source.read_text())
    source.write_text(before + re.sub("0x..", "0x7f", inputs) + after)
    status, printed = run_on_the_board(kit)
    assert (status, printed[:4]) == (1, "FAIL")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_the_header_preprocesses_a_photo_as_the_build_did(dtype, tmp_path):
    def make(s):
        x = s.input([1, 3, 16, 16], dtype)
        x = s.op("DequantizeLinear", x, np.float32(0.02), np.uint8(100)) if dtype == np.uint8 else x
        return s.op("Conv", x, s.weight(4, 3, 3, 3))

    (tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photos/one.png")
    model, kit = networks.saved(make, tmp_path), tmp_path / "kit"
    built = inlay.build(model, target="imxrt700", calibration=tmp_path / "photos", output=tmp_path / "bundle")
    export(built.output, kit, "device")
    (kit / "main.c").write_text("""
        #include <stdio.h>
        #include "model_model.h"
        int main(void) {
          int pixels = MODEL_MODEL_INPUT_0_WIDTH * MODEL_MODEL_INPUT_0_HEIGHT;
          for (int i = 0; i < pixels * MODEL_MODEL_INPUT_0_CHANNELS; ++i)
            putchar(model_model_input_0_from_pixel((uint8_t)getchar(), i % 3));
        }""")
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c"], cwd=kit, check=True)
    stored_type = np.uint8 if dtype == np.uint8 else np.int8
    ours = np.frombuffer(subprocess.check_output([kit / "a.out"], input=pixels.tobytes()), stored_type)
    session = LiteRtSession("model", (kit / "portable/model.tflite").read_bytes(), ["x0"])
    spec = TensorSpec("x0", np.dtype(dtype).name, (1, 3, 16, 16))
    (expected,) = session.stored_inputs({"x0": Preprocessing().array(Image.fromarray(pixels), spec)[None]})
    np.testing.assert_allclose(ours, expected.ravel(), atol=1)
    assert np.mean(ours == expected.ravel()) > 0.99
