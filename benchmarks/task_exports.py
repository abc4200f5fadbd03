"""Hold an export, run with no Inlay, to `inlay run`: its task.onnx, or its program for recordings. Both emulate."""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import onnxruntime as ort
from PIL import Image

from inlay.load.samples.dataset import spread
from inlay.pipeline.export import export
from job import Cells, Job
from tests.support.applications import printed, run_without_inlay, stock_answers
from tests.support.commands import cli_json
from tests.support.task_graphs import assert_same_answer
from zoo_encoders import choose_texts, read_sections

RUNS = 9
PHOTOS = 4
TEXTS = 20


def photos(job: Job) -> Cells:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "photos").mkdir()
        for photo in spread(sorted((job.data / "photos/test").iterdir()), PHOTOS):
            shutil.copy(photo, scratch / "photos")
        files = sorted((scratch / "photos").iterdir())
        app, answers = _exported_and_run(job, scratch / "photos", scratch)
        same = _same_answers(app, files, answers, scratch)
        return {"The same answers": f"{same} of {PHOTOS} photos"} | _times_of_host_steps(app, files[0])


def texts(job: Job) -> Cells:
    lines = choose_texts(read_sections(job.wikitext))[:TEXTS]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "texts.txt").write_text("\n".join(lines), encoding="utf-8")
        app, answers = _exported_and_run(job, scratch / "texts.txt", scratch)
        same = _same_answers(app, [[line] for line in lines], answers, scratch)
    return {"The same answers": f"{same} of {TEXTS} texts"}


def recording(job: Job) -> Cells:
    (file,) = (job.data / name for name in job.settings["data"])
    with tempfile.TemporaryDirectory() as folder:
        app, (answer,) = _exported_and_run(job, file, Path(folder))
        text = printed(run_without_inlay(app, Path(folder), app / "transcribe.py", file)).strip()
    return {"The same answers": f"{int(text == answer['text'])} of 1 recording, by `transcribe.py`"}


def _exported_and_run(job: Job, source: Path, scratch: Path) -> tuple[Path, list[dict]]:
    answers = cli_json("run", job.bundle, "--input", source, "--on", "emulator")["results"]
    return Path(export(job.bundle, scratch / "app", "device").output), answers


def _same_answers(app: Path, items: list, answers: list[dict], scratch: Path) -> int:
    same = 0
    for item, outputs, answer in zip(items, stock_answers(app, items, scratch), answers, strict=True):
        try:
            assert_same_answer(outputs, answer, outputs["offsets"])
        except AssertionError as difference:
            print(f"{item}: {difference}")
        else:
            same += 1
    return same


def _times_of_host_steps(app: Path, photo: Path) -> Cells:
    """The processor time of the steps around the network, on one thread, with zeros for the network's outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(app / "selftest/host_steps_of_task.onnx", options)
    _, *others = session.get_inputs()
    inputs = {}
    for value in others:
        inputs[value.name] = np.zeros(value.shape, value.type[len("tensor(") : -1].replace("float", "float32"))
    cells = {}
    for width, height in ((640, 480), (1920, 1080)):
        inputs["photo"] = np.asarray(Image.open(photo).convert("RGB").resize((width, height)))
        seconds = []
        for _ in range(RUNS):
            started = time.process_time()
            session.run(None, inputs)
            seconds.append(time.process_time() - started)
        cells[f"{width} x {height}"] = f"{1000 * statistics.median(seconds):.0f} ms"
    return cells
