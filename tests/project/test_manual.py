"""The manual: every link resolves, and the README and the guide work as written, in a clean clone."""

import os
import re
import runpy
import shlex
import shutil
import subprocess

import numpy as np
import pytest

from inlay import InputError
from inlay.load.models.llm import open_llm
from tests.support import networks
from tests.support.places import ROOT, SHARED
from tests.support.vendors import needs_emulator

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDE = {page.stem: page for page in sorted(ROOT.glob("docs/guide/*.md"))}
MOST_WORDS_IN_THE_GUIDE = 10_000
# A page that goes on from others has their bundles.
GOES_ON_FROM = {"assistant": ("chat", "embedder")}
# These stand for the reader's own files, by the page that asks for them and the place where it does.
A_YOLO = {
    "yolov8n_int8.tflite": "field/yolov8n_int8.tflite",
    "photos": "photos/calibration",
    "scene.jpg": "photos/test/185_Norfolk_terrier.jpg",
}
READERS_FILES = {
    "README": A_YOLO,
    "detector": {f"build/{name}": source for name, source in A_YOLO.items()},
    "assistant": {"build/meeting.wav": "speech/austen-0880.wav"},
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
THE_TESTS = "scripts/test\n"  # which cannot be run from inside themselves
NEXT_BLOCK = "-- the next block --"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\(([^)]*)\)", re.sub("`[^`\n]*`", "", BLOCK.sub("", page.read_text())))


def test_every_link_within_the_project_resolves_and_every_page_has_one():
    linked = set()
    for page in PAGES:
        for link in links(page):
            if link.startswith("https://"):
                continue
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors(target), (page.name, link)
            linked.add(target)
    assert linked >= {*PAGES[1:], *ROOT.glob("docs/pictures/*")}


def test_the_pictures_are_light():
    assert 0 < sum(picture.stat().st_size for picture in ROOT.glob("docs/pictures/*")) < 500_000


def test_the_guide_is_short():
    assert sum(len(page.read_text().split()) for page in GUIDE.values()) <= MOST_WORDS_IN_THE_GUIDE


def test_the_page_of_the_python_api_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/python_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/python_api.py"


def test_the_readmes_powershell_gives_inlay_the_command_that_its_first_block_does():
    """No PowerShell runs here. That command is run as written on Linux, and its like under Wine."""
    (_, first), *_ = blocks = BLOCK.findall(README.read_text())
    (powershell,) = [text for language, text in blocks if language == "powershell"]
    assert powershell.splitlines()[-1].split()[1:] == first.split()[1:]


def test_ci_runs_the_readmes_test_command():
    assert ("sh", THE_TESTS) in BLOCK.findall(PAGES[0].read_text())
    assert f"\n{THE_TESTS}" in (ROOT / ".ci/run").read_text()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    try:
        open_llm("HuggingFaceTB/SmolLM2-135M-Instruct").weights()
    except InputError as error:
        pytest.skip(f"the hub is not available: {error.cause}")
    folder = tmp_path_factory.mktemp("clone")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in listed.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def masked(text):
    """Figures differ a little from one machine to another, and the columns' widths with them."""
    return re.sub(r"[+-]?\d[\d,.]*", "0", " ".join(text.split()))


def is_among(shown, printed):
    pattern = ".*".join(re.escape(masked(part)) for part in shown.split("..."))
    return any(re.fullmatch(pattern, masked(line)) for line in printed.splitlines())


def add_the_readers_files(page, clone):
    """Returns the names of those that are not to be had."""
    (clone / "build").mkdir(exist_ok=True)
    if page.stem == "own-model":
        model = networks.saved(networks.small_cnn, clone / "build", samples=32)
        ((name, samples),) = np.load(model.with_suffix(".npz")).items()
        np.savez(clone / "build/samples.npz", **{name: samples[:24]})
        np.savez(clone / "build/other.npz", **{name: samples[24:]})
        networks.with_dynamic_axes(model, "batch", 3, 16, 16)
    missing = []
    for name, source in READERS_FILES.get(page.stem, {}).items():
        if (SHARED / "data" / source).exists():
            (clone / name).symlink_to(SHARED / "data" / source)
        else:
            missing.append(name)
    return missing


@pytest.fixture(scope="module")
def followed():
    return set()


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize("name", ["README", *[name for name, page in GUIDE.items() if "```" in page.read_text()]])
def test_its_commands_run_and_print_what_it_shows(name, clone, followed):
    for needed in (*GOES_ON_FROM.get(name, ()), name):
        if needed not in followed:
            follow(GUIDE.get(needed, README), clone)
            followed.add(needed)


def follow(page, clone):
    text = page.read_text()
    missing = add_the_readers_files(page, clone)
    if missing and page != README:
        pytest.skip(f"needs outside data, for {', '.join(missing)}")
    if missing:
        text = text.partition("\n## ")[0]
    script, shown = [], []
    for language, block in BLOCK.findall(text):
        assert language in ("sh", "python", "text") or (language, page) == ("powershell", README)
        if language == "text":
            shown[-1] += filter(None, block.splitlines())
        elif block != THE_TESTS and language != "powershell":
            script.append(f"python -c {shlex.quote(block)}\n" if language == "python" else block)
            shown.append([])
    # The clone installs its own Inlay, and has only the extras that the page asks for.
    own = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in own}
    commands = "trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT\n" + f"echo\necho '{NEXT_BLOCK}'\n".join(script)
    done = subprocess.run(
        ["bash", "-e", "-c", commands],
        cwd=clone,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    for lines, printed in zip(shown, done.stdout.split(NEXT_BLOCK), strict=True):
        assert [line for line in lines if not is_among(line, printed)] == []
    if missing:
        pytest.skip(f"only the first screen ran, as the rest needs outside data, for {', '.join(missing)}")
