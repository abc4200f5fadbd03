"""Use an export as an application does: by its README's own lines, and with no Inlay."""

import importlib.metadata
import json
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

_BEFORE_ITEMS = """
import importlib.util, json, sys
import numpy as np
assert importlib.util.find_spec("inlay") is None
folder, prompt = sys.argv[1], "Hello there"
"""
_BEFORE = _BEFORE_ITEMS + 'inputs = dict(np.load("inputs.npz"))\n'
_FOR_EACH_ITEM = """
for number, item in enumerate(json.load(sys.stdin)):
    offsets = []
    if session.get_inputs()[0].name == "photo":
        from PIL import Image

        held = {"photo": np.asarray(Image.open(item).convert("RGB"))}
    else:
        from tokenizers import Tokenizer

        text = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(*item)
        offsets = text.offsets
        words = [-1 if word is None else word for word in text.word_ids]
        held = {"token_ids": [text.ids], "type_ids": [text.type_ids], "word_ids": [words]}
    outputs = session.run(None, {each.name: np.asarray(held[each.name]) for each in session.get_inputs()})
    np.savez(f"{number}.npz", offsets=offsets, **{each.name: out for each, out in zip(session.get_outputs(), outputs)})
"""


def readme_lines(export, language):
    return re.search(rf"```{language}\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1]


def run_without_inlay(export, scratch, *arguments, packages=(), python=None, **options):
    """Run an interpreter that has only the packages that the README pins, these others, and NumPy.

    `python` is one in an environment that was installed so. Without it, the packages are links to this one's.
    """
    site = scratch / "site"
    command = [python, "-E"] if python else [sys.executable, "-S"]
    if not site.exists():
        site.mkdir(parents=True)
        pinned = dict(re.findall(r"`([a-z-]+)==([0-9.]+)`", (export / "README.md").read_text()))
        for name in (*pinned, *packages, "numpy"):
            installed = importlib.metadata.distribution(name)
            assert installed.version == pinned.get(name, installed.version)
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                (site / top).symlink_to(installed.locate_file(top))
    environment = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(
        [*command, *arguments], env=environment, cwd=scratch, capture_output=True, text=True, **options
    )


def printed(done):
    """The output of a program that has ended well, less a remark of the emulator's."""
    assert done.returncode == 0, done.stderr[-2000:]
    return re.sub(r" # LIBNATIVE.*\n", "", done.stdout)


def stock_python(export, inputs, scratch, after="np.savez('outputs.npz', *outputs)"):
    """Run the README's Python."""
    scratch.mkdir(parents=True, exist_ok=True)
    np.savez(scratch / "inputs.npz", **inputs)
    done = run_without_inlay(export, scratch, "-c", _BEFORE + readme_lines(export, "python") + after, export)
    assert done.returncode == 0, done.stderr[-2000:]
    with np.load(scratch / "outputs.npz") as outputs:
        return list(outputs.values())


def stock_answers(export, items, scratch, python=None):
    """Give photos' files, or texts, to the session that the README's Python opens.

    Returns the outputs for each by name, with the offsets of a text's tokens.
    """
    opening, _ = readme_lines(export, "python").split("outputs = ")
    program = _BEFORE_ITEMS + opening + _FOR_EACH_ITEM
    listed = json.dumps(items, default=str)
    done = run_without_inlay(export, scratch, "-c", program, export, packages=["pillow"], python=python, input=listed)
    assert done.returncode == 0, done.stderr[-2000:]
    return [dict(np.load(scratch / f"{number}.npz", allow_pickle=True)) for number in range(len(items))]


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
