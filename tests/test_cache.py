"""An edit to the source empties the build cache if it could change a cached step, and otherwise does not."""

import shutil
from pathlib import Path

import pytest

import inlay
from inlay import cache
from tests.support.imports import import_graph

SOURCE = Path(inlay.__file__).parent


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "inlay"
    return shutil.copytree(SOURCE, copy, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("report/pages.py", False),
        ("cli/commands.py", False),
        ("quantize/gptq.py", True),
        ("backends/qnn/chips.toml", True),
        ("load/pytorch/child/__init__.py", True),
        ("a_new_package/report/steps.py", True),
    ],
)
def test_which_edits_empty_the_cache(file, counts, source):
    before = cache.source_digest(source)
    path = source / file
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as opened:
        opened.write("# An edit.\n")
    assert (cache.source_digest(source) != before) == counts


def test_an_entry_is_named_by_that_hash(empty_cache, monkeypatch):
    assert cache.source_digest(SOURCE) in cache._code()
    with cache.entry("the same") as before:
        pass
    monkeypatch.setattr(cache, "_code", lambda: ("another",))
    with cache.entry("the same") as after:
        assert after.folder != before.folder


def test_no_cached_step_imports_what_is_not_hashed():
    graph = import_graph()
    # A back end is handed to a cached step, and a child process is started by its name, so no import shows either.
    makers = graph.find_descendants("inlay.backends") | graph.find_descendants("inlay.load")
    users = set()
    for module in graph.find_modules_that_directly_import("inlay.cache"):
        path = SOURCE.parent / module.replace(".", "/")
        if path.is_dir():
            path /= "__init__"
        if "entry(" in path.with_suffix(".py").read_text(encoding="utf-8"):
            users.add(module)
    assert users

    reached = makers | users
    for module in makers | users:
        reached |= graph.find_upstream_modules(module)
    packages = {module.split(".")[1] for module in reached}
    assert packages.isdisjoint(cache.UNHASHED_PACKAGES)
