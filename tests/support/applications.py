"""Use an export as an application does: by its README's own lines, and with no Inlay."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

HEADERS = os.environ.get("ONNXRUNTIME_ROOT")
needs_cpp = pytest.mark.skipif(
    not (HEADERS and shutil.which("cmake")), reason="needs CMake, and ONNX Runtime's headers under ONNXRUNTIME_ROOT"
)

_BEFORE = """
import importlib.util, sys
import numpy as np
assert importlib.util.find_spec("inlay") is None
folder, prompt = sys.argv[1], "Hello there"
inputs = dict(np.load("inputs.npz"))
"""


def readme_lines(export, language):
    return re.search(rf"```{language}\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1]


def stock_python(export, inputs, scratch, after="np.savez('outputs.npz', *outputs)"):
    """Run the README's Python in an interpreter that has only the packages that the README names, and NumPy."""
    site = scratch / "site"
    site.mkdir(parents=True)
    packages = re.findall(r"`([a-z-]+)==([0-9.]+)`", (export / "README.md").read_text())
    for name, version in [*packages, ("numpy", np.__version__)]:
        installed = importlib.metadata.distribution(name)
        assert installed.version == version
        for top in {file.parts[0] for file in installed.files} - {".."}:
            (site / top).symlink_to(installed.locate_file(top))
    np.savez(scratch / "inputs.npz", **inputs)
    program = _BEFORE + readme_lines(export, "python") + after
    done = subprocess.run(
        [sys.executable, "-S", "-c", program, export],
        env={"PYTHONPATH": str(site), "ORT_DISABLE_TELEMETRY": "1"},
        cwd=scratch,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    with np.load(scratch / "outputs.npz") as outputs:
        return list(outputs.values())


def build_cpp(source, folder):
    """`source` holds the self-test's CMakeLists.txt. The library is the wheel's, as that is the README's release."""
    (released,) = Path(ort.__file__).with_name("capi").glob("libonnxruntime.so.*")
    folder.mkdir(exist_ok=True)
    (library := folder / "libonnxruntime.so.1").symlink_to(released)
    places = f"-DONNXRUNTIME_ROOT={HEADERS}", f"-DONNXRUNTIME_LIBRARY={library}"
    for command in (["-S", source, "-B", folder, *places], ["--build", folder]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "selftest"


def run_cpp(program, export):
    provider = pytest.importorskip("onnxruntime_qnn").get_library_path()
    done = subprocess.run([program, export, provider], capture_output=True, text=True, cwd=Path(program).parent)
    return done.returncode, done.stdout + done.stderr
