"""A pytest plugin for the markers that choose which tests run: `compiler`, `slow` and `slow_after`."""

import collections
import os
import tempfile
from pathlib import Path

import pytest

_CHILD_STARTUP = Path(__file__).with_name("child_startup")
_COMPILER_LOG = pytest.StashKey[Path]()


def pytest_configure(config):
    """Have every Python process below this one write a line to a log, if it is a vendor's compiler."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    log = config.stash[_COMPILER_LOG] = Path(folder.name, "compilers")
    log.touch()
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setenv("INLAY_TEST_COMPILER_LOG", str(log))
    patch.setenv("PYTHONPATH", str(_CHILD_STARTUP), prepend=os.pathsep)


@pytest.fixture(scope="session")
def compiler():
    """A fixture that compiles asks for this one, and every test that uses it is then marked `compiler`."""


# This runs before `-m` selects, which must see the markers that are added here.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases_seen = collections.Counter()
    for item in items:
        if "compiler" in item.fixturenames:
            item.add_marker("compiler")
        slow_after = item.get_closest_marker("slow_after")
        if slow_after:
            cases_seen[item.function] += 1
            if cases_seen[item.function] > slow_after.args[0]:
                item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _failing_if_it_compiles_unmarked(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _failing_if_it_compiles_unmarked(item))


def _failing_if_it_compiles_unmarked(item):
    log = item.config.stash[_COMPILER_LOG]
    log.write_text("")
    result = yield
    started = log.read_text().split()
    is_marked = item.get_closest_marker("compiler") or item.get_closest_marker("slow")
    if started and not is_marked:
        pytest.fail(f"It started {started[0]}. Mark it `compiler` or `slow`.", pytrace=False)
    return result
