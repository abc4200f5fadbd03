"""`benchmarks/zoo.py`, on tiny models in local folders."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.folders import edit_json
from tests.support.language_models import CONTEXT, PREFILL
from tests.support.places import ROOT
from tests.support.vendors import needs_emulator

ZOO = ROOT / "benchmarks/zoo.py"
SMALL_GRAPHS = ["--context-length", str(CONTEXT), "--prefill-length", str(PREFILL), "--draft-length", "0"]
MEASURED_COLUMNS = ("Precision", "Verdict", "Loss", "Cycles", "Size", "Build", "Memory")


def zoo(*arguments, status=0):
    done = subprocess.run([sys.executable, ZOO, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def table(done):
    """The cells by row and column."""
    lines = [line for line in done.stdout.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {cells[0].strip("`"): dict(zip(header, cells, strict=True)) for cells in rows}


def measured(done):
    return [line.removeprefix("== ") for line in done.stderr.splitlines() if line.startswith("== ")]


def write_rows(path, **rows):
    lines = []
    for name, settings in rows.items():
        lines.append(f"[{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    path.write_text("\n".join(lines))
    return path


def result(work, row, measurement):
    return json.loads((work / "rows" / row / f"{measurement}.json").read_text())["result"]


@pytest.fixture
def text(tmp_path):
    pytest.importorskip("transformers")
    path = tmp_path / "text.txt"
    path.write_text(" ".join(f"Barge {number} passed the lock at {number % 24}:00." for number in range(90)))
    return path


@pytest.mark.slow
def test_an_empty_folder_gives_every_row_as_not_run(tmp_path):
    rows = table(zoo(tmp_path, "--table"))
    emulated = [
        "smol135",
        "granite",
        "granite-6490",
        "lfm2",
        "qwen3_5",
        "gemma4",
        "yolo",
        "deeplab",
        "mobilenet",
        "efficientnet",
    ]
    assert [name for name, cells in rows.items() if cells["Emulator"]] == emulated
    assert {cells[column] for cells in rows.values() for column in MEASURED_COLUMNS} == {"not run"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"), [(["nothing"], "smol135"), (["gpt2"], "--text"), (["--text", "absent.txt"], "absent.txt")]
)
def test_a_wrong_command_line_is_refused_before_any_build(arguments, named, tmp_path):
    assert named in zoo(tmp_path, *arguments, status=2).stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@needs_emulator
def test_a_run_goes_on_where_the_last_one_stopped(model, text, tmp_path):
    # The template prints the date, as some real ones do. Both sides must be given the same one.
    model = shutil.copytree(model, tmp_path / "model")
    dated = '{{ strftime_now("%d %B %Y") }}' + tiny.TEMPLATE
    edit_json(model / "tokenizer_config.json", lambda settings: settings.update(chat_template=dated))
    rows_file = write_rows(
        tmp_path / "rows.toml",
        absent={"model": str(tmp_path / "absent")},
        npu={"model": str(model), "options": SMALL_GRAPHS, "emulator": True},
        gpu={"model": str(model), "options": [*SMALL_GRAPHS, "--backend", "gpu"]},
    )
    work = tmp_path / "work"
    command = work, "--rows-file", rows_file, "--text", text

    first = zoo(*command, "npu", "--measure", "loss")
    assert measured(first) == ["npu: build", "npu: loss"]
    assert table(first)["npu"]["Cycles"] == "not run"
    loss = result(work, "npu", "loss")
    assert (loss["text"]["tokens"], loss["chat"]["tokens"], loss["notes"]) == (2048, CONTEXT, [])
    assert 0 < loss["text"]["kl"] < 0.05
    assert 0 < loss["chat"]["kl"] < 0.05
    logits = {path: path.stat().st_mtime_ns for path in (work / "logits").iterdir()}

    second = zoo(*command, status=1)
    assert measured(second) == [
        "absent: build",
        "npu: cycles",
        "npu: emulator",
        "gpu: build",
        "gpu: loss",
        "gpu: cycles",
    ]
    assert "`absent`: the build measurement failed" in second.stdout
    rows = table(second)
    assert "not run" not in [*rows["npu"].values(), *rows["gpu"].values()]
    assert rows["npu"]["Cycles"].startswith("decode ")
    assert rows["gpu"]["Cycles"] == "no estimate"
    assert result(work, "gpu", "loss")["text"]["kl"] < 1e-4
    emulated = result(work, "npu", "emulator")
    assert emulated["emulator"]["tokens"] == emulated["cpu"]["tokens"] == 40
    assert emulated["emulator"]["kl"] != emulated["cpu"]["kl"]
    assert emulated["emulator"]["kl"] < 0.05
    # The second row of the model used the first one's logits. Only the emulator's short text is new.
    assert {path: path.stat().st_mtime_ns for path in logits} == logits
    assert len(list((work / "logits").iterdir())) == len(logits) + 1

    # A build that gives the same files keeps the scores. Other data or other options do not.
    rebuilt = zoo(*command, "gpu", "--measure", "build", "--again")
    assert (measured(rebuilt), table(rebuilt)["gpu"]["Loss"]) == (["gpu: build"], rows["gpu"]["Loss"])
    text.write_text("Another text.")
    assert table(zoo(*command, "--table"))["npu"] == rows["npu"] | {"Loss": "not run", "Emulator": "not run"}
    write_rows(rows_file, npu={"model": str(model)})
    assert table(zoo(*command, "--table"))["npu"]["Size"] == "not run"


@pytest.mark.slow
def test_the_reference_is_the_library_and_a_base_model_has_no_chat(model, text, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    edit_json(base / "tokenizer_config.json", lambda settings: settings.pop("chat_template"))
    rows_file = write_rows(tmp_path / "rows.toml", base={"model": str(base), "options": SMALL_GRAPHS})
    work = tmp_path / "work"
    command = work, "--rows-file", rows_file, "--text", text
    zoo(*command, "--measure", "build")

    # Only the library reads the folder from here on, so these changes stand for a build that misread it.
    edit_json(base / "config.json", lambda config: config.update(hidden_act="relu"))
    settings = (base / "tokenizer_config.json").read_text()
    tiny.write_tokenizer(base, opens_with_bos=True)
    (base / "tokenizer_config.json").write_text(settings)
    edit_json(
        work / "rows/base/build.json", lambda record: record["result"].update(kl=0.25, repairs=["It was mended."])
    )
    done = zoo(*command, "--measure", "loss")

    assert result(work, "base", "loss")["text"]["kl"] > 0.05
    assert table(done)["base"]["Loss"].endswith("no chat template")
    assert table(done)["base"]["Verdict"].endswith(", KL 0.2500")
    assert "- `base`: It was mended." in done.stdout
    assert "- `base`: The bundle's tokenizer gives the text other tokens" in done.stdout
