"""The markers that make the quick loops: which cases they select, and that a missing one is noticed."""

import re
import subprocess
import sys

from tests.support.places import ROOT

TESTS = """
import subprocess, sys
import pytest

def start_a_compiler():
    grandchild = [sys.executable, "-c", "pass", "ethosu.vela"]
    subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.run({grandchild})"])

@pytest.fixture
def compiled():
    start_a_compiler()

@pytest.fixture
def declared(compiler, compiled):
    pass

def test_unmarked():
    start_a_compiler()

def test_unmarked_fixture(compiled):
    pass

@pytest.mark.compiler
def test_marked():
    start_a_compiler()

def test_marked_by_its_fixture(declared):
    pass

@pytest.mark.slow_after(2)
@pytest.mark.parametrize("case", "abc")
def test_cases(case):
    pass
"""


def test_a_quick_test_that_compiles_must_say_so_and_later_cases_are_slow(tmp_path):
    (tmp_path / "test_them.py").write_text(TESTS)
    options = ["-v", "-m", "not slow", "-p", "tests.support.markers", "--disable-plugin-autoload"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert dict(re.findall(r"::test_(\S+) (PASSED|FAILED|ERROR)", done.stdout)) == {
        "unmarked": "FAILED",
        "unmarked_fixture": "ERROR",
        "marked": "PASSED",
        "marked_by_its_fixture": "PASSED",
        "cases[a]": "PASSED",
        "cases[b]": "PASSED",
    }
    assert "It started ethosu.vela" in done.stdout
