"""Hold an export to `inlay run` on the emulator: its task.onnx for photos or texts, or its program for recordings.

python benchmarks/task_exports.py BUNDLE INPUT [--python PYTHON]

INPUT is a folder of photos or recordings, or a file with a text a line, or a pair with a tab between. PYTHON is that of
an environment with no Inlay, which has the README's pip packages and Pillow.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import onnxruntime as ort
from PIL import Image

from inlay.pipeline.export import export
from tests.support.applications import printed, run_without_inlay, stock_answers
from tests.support.commands import cli_json
from tests.support.task_graphs import assert_same_answer

RUNS = 9


def same_transcripts(app: Path, files: list[Path], answers: list[dict], scratch: Path, python: str | None) -> int:
    same = 0
    for file, answer in zip(files, answers, strict=True):
        text = printed(run_without_inlay(app, scratch, app / "transcribe.py", file, python=python)).strip()
        same += text == answer["text"]
        print(f"{file.name}: {text}")
    return same


def same_answers(app: Path, items: list, answers: list[dict], scratch: Path, python: str | None) -> int:
    same = 0
    for item, outputs, answer in zip(items, stock_answers(app, items, scratch, python), answers, strict=True):
        try:
            assert_same_answer(outputs, answer, outputs["offsets"])
        except AssertionError as difference:
            print(f"{item}: {difference}")
        else:
            same += 1
    boxes = sum(len(answer.get("boxes", ())) for answer in answers)
    if boxes:
        print(f"Inlay finds {boxes} boxes.")
    return same


def time_host_steps(app: Path, photo: Path) -> None:
    """The processor time of the steps around the network, on one thread, with zeros for the network's outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(app / "selftest/host_steps_of_task.onnx", options)
    _, *others = session.get_inputs()
    inputs = {}
    for value in others:
        inputs[value.name] = np.zeros(value.shape, value.type[len("tensor(") : -1].replace("float", "float32"))
    for size in ((640, 480), (1920, 1080)):
        inputs["photo"] = np.asarray(Image.open(photo).convert("RGB").resize(size))
        seconds = []
        for _ in range(RUNS):
            started = time.process_time()
            session.run(None, inputs)
            seconds.append(time.process_time() - started)
        print(f"The host's steps take {1000 * statistics.median(seconds):.0f} ms at {size[0]}x{size[1]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("input", type=Path)
    parser.add_argument("--python")
    arguments = parser.parse_args()
    source = arguments.input.resolve()
    answers = cli_json("run", arguments.bundle, "--input", source, "--on", "emulator")["results"]
    if source.is_dir():
        items = sorted(source.iterdir())
    else:
        items = [line.split("\t") for line in source.read_text(encoding="utf-8").splitlines()]

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        app = Path(export(arguments.bundle, scratch / "app", "device").output)
        compare = same_transcripts if (app / "transcribe.py").exists() else same_answers
        print(f"{compare(app, items, answers, scratch, arguments.python)} of {len(items)} answers are the same.")
        if compare is same_answers and source.is_dir():
            time_host_steps(app, items[0])


if __name__ == "__main__":
    main()
