"""`benchmarks/figures.py`, in a copy of the project whose figures are of tiny models."""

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

SMALL_GRAPHS = ["--context-length", str(CONTEXT), "--prefill-length", str(PREFILL), "--draft-length", "0"]
TEXT = "wikitext2-valid.txt"
PAGES = ("README.md", "docs/figures.md")


class Project:
    def __init__(self, folder):
        self.root = folder / "project"
        self.data = folder / "data"
        self.work = folder / "work"
        (self.root / "docs").mkdir(parents=True)
        for name in ("src", "benchmarks"):
            shutil.copytree(ROOT / name, self.root / name)
        for name in (*PAGES, "requirements.lock"):
            shutil.copy(ROOT / name, self.root / name)
        self.data.mkdir()
        lines = (f"Barge {number} passed the lock at {number % 24}:00." for number in range(90))
        (self.data / TEXT).write_text(" ".join(lines))

    def list_entries(self, **entries):
        lines = []
        for name, keys in entries.items():
            lines.append(f"[{name}]")
            keys = {"table": "language", "measure": ["zoo_text.loss"], "data": [TEXT]} | keys
            lines += [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        (self.root / "benchmarks/figures.toml").write_text("\n".join(lines))

    def figures(self, *arguments, status=0):
        command = [sys.executable, self.root / "benchmarks/figures.py", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    def measure(self, *arguments, status=0):
        done = self.figures(self.work, self.data, *arguments, status=status)
        return [line.removeprefix("== ") for line in done.stderr.splitlines() if line.startswith("== ")]

    def outdated(self):
        return self.figures().stdout.splitlines()

    def append(self, name, text):
        with (self.root / name).open("a") as file:
            file.write(text)

    def page(self, name="docs/figures.md"):
        return (self.root / name).read_text(encoding="utf-8")

    def rows(self):
        """Those of the page's first table, by column."""
        first_table = self.page().partition("\n| Model")[2].partition("\n\n")[0]
        header, _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in f"| Model{first_table}".split("\n")
        )
        return [dict(zip(header, cells, strict=True)) for cells in rows]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.slow
def test_the_pages_show_what_was_measured(project):
    """Any change to the source may add a mark, and needs no new page until its figures are measured again."""

    def figures_of(text):
        return [line.replace(" †", "") for line in text.splitlines() if line.startswith("|")]

    project.figures()
    for name in PAGES:
        assert figures_of(project.page(name)) == figures_of((ROOT / name).read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "named"), [("nothing", "smol135"), ("yolo", "needs photos")])
def test_a_wrong_command_line_is_refused_before_any_build(name, named, project):
    assert named in project.figures(project.work, project.data, "gpt2", name, status=2).stderr.splitlines()[-1]
    assert not project.work.exists()


@pytest.mark.slow
@needs_emulator
def test_a_run_goes_on_where_it_stopped_and_measures_again_only_what_a_change_can_move(model, project):
    pytest.importorskip("transformers")
    # The template prints the date, as some real ones do. Both sides must be given the same one.
    model = shutil.copytree(model, project.data / "model")
    dated = '{{ strftime_now("%d %B %Y") }}' + tiny.TEMPLATE
    edit_json(model / "tokenizer_config.json", lambda settings: settings.update(chat_template=dated))
    (project.data / "empty").mkdir()
    project.list_entries(
        empty={"model": "empty"},
        npu={"model": "model", "options": SMALL_GRAPHS, "measure": ["zoo_text.loss", "zoo_text.emulator"]},
        gpu={"model": "model", "options": [*SMALL_GRAPHS, "--backend", "gpu"], "headline": True},
    )
    assert project.measure("npu") == ["npu: zoo_build.build", "npu: zoo_text.loss", "npu: zoo_text.emulator"]
    logits = set((project.work / "logits").iterdir())
    assert project.measure(status=1) == ["empty: zoo_build.build", "gpu: zoo_build.build", "gpu: zoo_text.loss"]
    assert set((project.work / "logits").iterdir()) == logits
    npu, gpu = project.rows()
    assert "" not in npu.values()
    assert 0 < float(npu["KL"]) < 0.05
    assert 0 < float(npu["KL in a chat"]) < 0.05
    assert 0 < float(npu["Emulator"].split()[0]) < 0.05
    assert (float(gpu["KL"]), gpu["Tokens a second"]) == (0, "")
    assert project.page("README.md").count("| model |") == 1
    assert "†" not in project.page()

    failed = "outdated: empty (zoo_build.build, zoo_text.loss)"
    project.append("src/inlay/quantize/gptq.py", "# A comment changes nothing.\n")
    project.append("src/inlay/runtime/server/app.py", "NO_PART_OF_A_BUILD = 1\n")
    assert project.outdated() == [failed]

    # A build that gives the same files keeps the scores.
    project.append("src/inlay/pipeline/finish.py", "CHANGED = 1\n")
    assert len(project.outdated()) == 3
    assert project.rows()[1]["Model"] == "model †"
    assert project.measure("gpu") == ["gpu: zoo_build.build"]
    assert project.rows()[1]["Model"] == "model"

    # The compiler's worker is a process of its own.
    assert "src/inlay/backends/qnn/worker.py" in (project.root / "benchmarks/measured.json").read_text()

    (project.data / TEXT).write_text((project.data / TEXT).read_text().replace("Barge", "Ferry"))
    assert "gpu: zoo_text.loss" in project.measure("gpu")

    # Only the library reads the folder from here on, so these changes stand for a build that misread it.
    edit_json(model / "config.json", lambda config: config.update(hidden_act="relu"))
    settings = (model / "tokenizer_config.json").read_text()
    tiny.write_tokenizer(model, opens_with_bos=True)
    (model / "tokenizer_config.json").write_text(settings)
    project.append("benchmarks/zoo_text.py", "CHANGED = 1\n")
    assert project.measure("gpu") == ["gpu: zoo_text.loss"]
    assert float(project.rows()[1]["KL"]) > 0.05
    assert "- model: The bundle's tokenizer gives the text other tokens" in project.page()


# A build whose files depend on the machine, and a score that says whose files it read.
ON_A_MACHINE = """
def build(job):
    machine = (job.data / "machine").read_text()
    job.bundle.mkdir(exist_ok=True)
    (job.bundle / "built on").write_text(machine)
    return {"Model": "model", "bundle": machine}

def score(job):
    return {"KL": (job.bundle / "built on").read_text()}
"""


@pytest.mark.slow
def test_one_run_on_another_machine_leaves_no_score_of_the_old_bundle(project):
    (project.root / "benchmarks/zoo_build.py").write_text(ON_A_MACHINE)
    scored = {"model": "model", "measure": ["zoo_build.score"]}
    project.list_entries(scored=scored)
    (project.data / "machine").write_text("first")
    project.measure()

    shutil.rmtree(project.work)
    (project.data / "machine").write_text("second")
    project.list_entries(scored=scored, added={"bundle_of": "scored", "measure": ["zoo_build.score"]})
    project.measure()
    assert [row["KL"] for row in project.rows()] == ["second", "second"]
    assert project.outdated() == []
