"""Build real models by name, score each bundle against the model's own library, and print one Markdown table.

python benchmarks/zoo.py WORK [ROW...] [--text FILE] [--photos FOLDER] [--models FOLDER] [--measure NAME]... [--again]
python benchmarks/zoo.py WORK [ROW...] --table

The rows are in zoo.toml, and FILE is WikiText-2's validation text. The folder of photos has "calibration" and
"test", of ImageNet. Each finished measurement is saved in WORK, so a rerun goes on where the last one stopped. WORK
knows nothing of Inlay's code: after a change to that, add --again.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import tomllib
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from hybrids import trained_model
from inlay.bundle.folder import Bundle
from measure import in_child_process, run_inlay
from zoo_photos import PhotoScorer
from zoo_questions import QuestionScorer
from zoo_text import TextScorer

ROWS_FILE = Path(__file__).with_name("zoo.toml")
MEASUREMENTS = ("build", "loss", "cycles", "emulator")
_NEED_DATA = ("loss", "emulator")
PHOTO_TASKS = ("image-classification", "object-detection", "semantic-segmentation")
NOT_RUN = "not run"
COLUMNS = ("Row", "Model", "Target", "Precision", "Verdict", "Loss", "Emulator", "Cycles", "Size", "Build", "Memory")


@dataclass(frozen=True)
class Row:
    name: str
    model: str
    task: str = "text-generation"  # It chooses the row's scorer.
    target: str = "snapdragon-x-elite"
    options: Sequence[str] = ()
    emulator: bool = False
    # If this is set, `model` is a family, of which hybrids.py trains a small model.
    trained_here: bool = False

    @property
    def build_arguments(self) -> list[str]:
        return [self.model, "--target", self.target, *self.options]


class Scorer(Protocol):
    """What the zoo needs to know about one kind of model. The three methods that do work run in a child process."""

    def data_digest(self) -> str | None:
        """Identify the data that bundles are scored on. None if the command line gave none."""

    def download(self, model: str) -> None:
        """Fetch all that a build reads, so that the download is not part of its time."""

    def loss(self, folder: Path) -> dict:
        """Score a bundle on the reference CPU. Any sentences under "notes" are printed below the table."""

    def emulator(self, folder: Path) -> dict:
        """Score a bundle on a little data, both on the emulator and on the reference CPU."""

    def describe_loss(self, loss: dict) -> str: ...

    def describe_emulator(self, scores: dict) -> str: ...

    def describe_cycles(self, bench: dict) -> str: ...


def read_rows(path: Path = ROWS_FILE) -> dict[str, Row]:
    tables = tomllib.loads(path.read_text(encoding="utf-8"))
    return {name: Row(name, **settings) for name, settings in tables.items()}


def make_scorers(work: Path, text: Path | None, photos: Path | None = None) -> dict[str, Scorer]:
    scorers: dict[str, Scorer] = dict.fromkeys(PHOTO_TASKS, PhotoScorer(work / "answers", photos))
    scorers["questions"] = QuestionScorer(photos)
    return scorers | {"text-generation": TextScorer(work / "logits", text)}


def with_its_files(row: Row, photos: Path | None, models: Path) -> Row:
    """A vision model's row, with its calibration photos and with the whole path of its file, if it is one."""
    if row.task not in PHOTO_TASKS or photos is None:
        return row
    model = row.model
    if model.endswith((".onnx", ".tflite")):
        model = str(models.absolute() / model)
    return replace(row, model=model, options=(*row.options, "--calibration", str(photos.absolute() / "calibration")))


def with_its_training(row: Row, text: Path | None, work: Path) -> Row:
    if not row.trained_here or text is None:
        return row
    return replace(row, model=str(trained_model(row.model, text, work.absolute() / "trained")))


class Zoo:
    """The work folder. Each row has a folder there, with its bundle and a JSON file for each measurement."""

    def __init__(self, work: Path, scorers: Mapping[str, Scorer]) -> None:
        self.work = work
        self.scorers = scorers

    def bundle_folder(self, row: Row) -> Path:
        return self.work / "rows" / row.name / "bundle"

    def saved(self, row: Row, measurement: str) -> dict | None:
        """The result, unless it is missing or was measured with other options, another bundle or other data."""
        path = self._record_path(row, measurement)
        if not path.exists():
            return None
        record = json.loads(path.read_text(encoding="utf-8"))
        inputs = self._inputs(row, measurement)
        for key, value in inputs.items():
            if record["inputs"].get(key) != value:
                return None
        return record["result"]

    def measure(self, row: Row, measurement: str, *, again: bool = False) -> dict:
        """The saved result, or else a new one. The bundle is built first if it is not there."""
        result = self.saved(row, measurement)
        if result is not None and not again:
            return result
        if measurement != "build":
            self.built(row)

        print(f"== {row.name}: {measurement}", file=sys.stderr, flush=True)
        path = self._record_path(row, measurement)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # If this attempt fails, the table must not show an older one's result.
        scorer = self.scorers[row.task]
        if measurement == "build":
            result = self._build(row)
        elif measurement == "cycles":
            result = self._cycles(row)
        elif measurement == "loss":
            result = in_child_process(scorer.loss, self.bundle_folder(row))
        else:
            result = in_child_process(scorer.emulator, self.bundle_folder(row))

        unfinished = path.with_suffix(".unfinished")
        record = {"inputs": self._inputs(row, measurement), "result": result}
        unfinished.write_text(json.dumps(record, indent=1), encoding="utf-8")
        unfinished.replace(path)
        return result

    def built(self, row: Row, *, again: bool = False) -> dict:
        """The build's report, with its bundle in place. A bundle that was deleted to save space is built again."""
        return self.measure(row, "build", again=again or not self.bundle_folder(row).is_dir())

    def _record_path(self, row: Row, measurement: str) -> Path:
        return self.bundle_folder(row).with_name(f"{measurement}.json")

    def _inputs(self, row: Row, measurement: str) -> dict:
        """What a result depends on. A build that gives the same files again leaves the other results valid."""
        if measurement == "build":
            return {"arguments": row.build_arguments}
        build = self.saved(row, "build") or {}
        inputs = {"bundle": build.get("files_digest")}
        if measurement in _NEED_DATA and (data := self.scorers[row.task].data_digest()):
            inputs["data"] = data
        return inputs

    def _build(self, row: Row) -> dict:
        folder = self.bundle_folder(row)
        in_child_process(self.scorers[row.task].download, row.model)
        with tempfile.TemporaryDirectory(dir=self.work) as empty_cache:
            environment = {**os.environ, "INLAY_CACHE_DIR": empty_cache}
            report, seconds, peak = run_inlay("build", *row.build_arguments, "-o", folder, environment=environment)
        files = Bundle.open(folder).manifest.model_dump(mode="json")["files"]
        digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
        return {**report, "wall_seconds": seconds, "peak_bytes": peak, "files_digest": digest}

    def _cycles(self, row: Row) -> dict:
        if self.built(row)["backend"] != "npu":
            return {"estimate": None}  # Only the NPU's compiler has a cost model.
        report, _, _ = run_inlay("bench", self.bundle_folder(row))
        return report


def measure_rows(zoo: Zoo, rows: Sequence[Row], measurements: Sequence[str], *, again: bool) -> list[str]:
    """Returns a sentence for each failure. A run takes hours, so one row's failure does not stop the others."""
    failures = []
    for row in rows:
        for measurement in measurements:
            if measurement == "emulator" and not row.emulator:
                continue
            try:
                zoo.measure(row, measurement, again=again)
            except Exception as error:
                traceback.print_exc()
                reason = str(error).partition("\n")[0] or type(error).__name__
                failures.append(f"`{row.name}`: the {measurement} measurement failed: {reason}")
                if zoo.saved(row, "build") is None:
                    break
    return failures


def table_cells(zoo: Zoo, row: Row) -> dict[str, str]:
    cells = dict.fromkeys(COLUMNS, NOT_RUN)
    cells |= {"Row": f"`{row.name}`", "Model": Path(row.model).name, "Target": row.target}
    if not row.emulator:
        cells["Emulator"] = ""
    build = zoo.saved(row, "build")
    if build is None:
        return cells

    if build["backend"] != "npu":
        cells["Target"] += f", {build['backend'].upper()}"
    cells["Precision"] = build["precision"]
    cells["Verdict"] = build["verdict"]
    if build.get("task") and build["placement"]["cpu_nodes"]:
        cells["Target"] += f", {build['placement']['cpu_nodes']} on the CPU"
    if build.get("kl") is not None:
        cells["Verdict"] += f", KL {build['kl']:.4f}"
    cells["Size"] = f"{build['bytes']['device'] / 1e6:,.1f} MB"
    cells["Build"] = f"{build['wall_seconds']:,.0f} s"
    cells["Memory"] = f"{build['peak_bytes'] / 2**30:.2f} GiB"

    scorer = zoo.scorers[row.task]
    if loss := zoo.saved(row, "loss"):
        cells["Loss"] = scorer.describe_loss(loss)
    if scores := zoo.saved(row, "emulator"):
        cells["Emulator"] = scorer.describe_emulator(scores)
    if bench := zoo.saved(row, "cycles"):
        cells["Cycles"] = scorer.describe_cycles(bench) if bench["estimate"] else "no estimate"
    return cells


def table_notes(zoo: Zoo, row: Row) -> list[str]:
    build = zoo.saved(row, "build") or {}
    loss = zoo.saved(row, "loss") or {}
    sentences = [*build.get("repairs", ()), *loss.get("notes", ())]
    bench = zoo.saved(row, "cycles")
    if bench and bench["estimate"] and bench["estimate"]["stand_in"] not in (None, row.target):
        sentences.append(f"The cycles are the compiler's estimate for {bench['estimate']['stand_in']}.")
    return sentences


def print_table(zoo: Zoo, rows: Sequence[Row], failures: Sequence[str]) -> None:
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    rows_by_note: dict[str, list[str]] = {}
    for row in rows:
        print(f"| {' | '.join(table_cells(zoo, row).values())} |")
        for sentence in table_notes(zoo, row):
            rows_by_note.setdefault(sentence, []).append(f"`{row.name}`")
    if rows_by_note or failures:
        print()
    for sentence, names in rows_by_note.items():
        print(f"- {', '.join(names)}: {sentence}")
    for failure in failures:
        print(f"- {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", help=f"all by default: {', '.join(read_rows())}")
    parser.add_argument("--text", type=Path, help="what language models are scored on")
    parser.add_argument("--photos", type=Path, help="what vision models are calibrated and scored on")
    parser.add_argument("--models", type=Path, default=Path(), help="the folder of the models that are files")
    parser.add_argument("--measure", choices=MEASUREMENTS, action="append", help="only this one; it may be repeated")
    parser.add_argument("--again", action="store_true", help="measure even what is saved")
    parser.add_argument("--table", action="store_true", help="measure nothing, and print what is saved")
    parser.add_argument("--rows-file", type=Path, default=ROWS_FILE, help="other rows, in the form of zoo.toml")
    arguments = parser.parse_intermixed_args()

    known = read_rows(arguments.rows_file)
    for name in arguments.rows:
        if name not in known:
            parser.error(f"there is no row {name}; the rows are {', '.join(known)}")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    rows = [with_its_files(known[name], arguments.photos, arguments.models) for name in arguments.rows or known]
    rows = [with_its_training(row, arguments.text, arguments.work) for row in rows]
    measurements = []
    if not arguments.table:
        measurements = [name for name in MEASUREMENTS if name in (arguments.measure or MEASUREMENTS)]

    work = arguments.work.absolute()
    zoo = Zoo(work, make_scorers(work, arguments.text, arguments.photos))
    needs_data = any(name in _NEED_DATA for name in measurements)
    for row in rows:
        if row.task not in zoo.scorers:
            parser.error(f"the row {row.name} is of the task {row.task}, which has no scorer")
        if needs_data and zoo.scorers[row.task].data_digest() is None:
            parser.error(f"the row {row.name} has no data to be scored on; give --text or --photos")

    failures = measure_rows(zoo, rows, measurements, again=arguments.again)
    print_table(zoo, rows, failures)
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()
