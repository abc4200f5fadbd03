"""The manual: every link resolves, and the README and the tutorials work as written, in a clean clone."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from inlay import InputError
from inlay.load.models.llm import open_llm
from tests.support.places import ROOT
from tests.support.vendors import needs_emulator

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = [ROOT / "docs/tutorials" / f"{name}.md" for name in ("chat", "text", "microcontroller")]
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


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize("page", [PAGES[0], *TUTORIALS], ids=lambda page: page.stem)
def test_its_commands_run_and_print_what_it_shows(page, clone):
    script, shown = [], []
    for language, text in BLOCK.findall(page.read_text()):
        if language == "text":
            shown[-1] += filter(None, text.splitlines())
        elif text != THE_TESTS:
            script.append(f"python -c {shlex.quote(text)}\n" if language == "python" else text)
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
