"""A pytest plugin that records, for a JUnit report, each test's CPU time and whether it reached a vendor's compiler."""

import os
import tempfile
import time
from pathlib import Path

import pytest

_STARTUP = Path(__file__).with_name("child_startup")
_shared = {}


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    log = Path(folder.name, "compilers")
    log.touch()
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setenv("INLAY_TEST_COMPILER_LOG", str(log))
    patch.setenv("PYTHONPATH", str(_STARTUP), prepend=os.pathsep)


def _state():
    return sum(os.times()[:4]), Path(os.environ["INLAY_TEST_COMPILER_LOG"]).stat().st_size, time.time()


def _since(before):
    after = _state()
    steps = Path(os.environ.get("INLAY_CACHE_DIR", "none")).glob("builds/*/compiled.npz")
    reached = after[1] > before[1] or any(step.parent.stat().st_mtime > before[2] for step in steps)
    return round(after[0] - before[0], 3), reached


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.scope == "function":
        return (yield)
    before = _state()
    try:
        return (yield)
    finally:
        _shared[fixturedef] = _since(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = _state()
    try:
        return (yield)
    finally:
        item.user_properties.append(("call", repr(_since(before))))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    before = _state()
    known = dict(_shared)
    try:
        return (yield)
    finally:
        seconds, reached = _since(before)
        for definition, cost in _shared.items():
            if cost is not known.get(definition):
                seconds -= cost[0]
        item.user_properties.append(("setup", repr((seconds, reached))))
        for definitions in item._fixtureinfo.name2fixturedefs.values():
            used = definitions[-1]
            if used in _shared:
                item.user_properties.append((f"fixture {used.scope} {used.argname}", repr(_shared[used])))
