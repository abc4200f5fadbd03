"""Streams, signals and exit statuses, which Windows has its own ways with."""

import subprocess
import sys

import pytest

import inlay
from inlay.tool import run_module
from tests.support import networks
from tests.support.commands import INLAY

# Ctrl-C goes to every process of a console, so this runs in a console of its own. It waits for the compiler to start.
PRESS_CTRL_C = """
import os, signal, sys, time, psutil
signal.signal(signal.SIGINT, lambda *_: None)
staged, *arguments = sys.argv[1:]
command = psutil.Popen(arguments)
while command.poll() is None and not (os.path.exists(staged) and command.children()):
    time.sleep(0.05)
os.kill(0, signal.CTRL_C_EVENT)
sys.exit(command.wait())
"""


def test_a_stream_may_go_to_nul(home):
    """Windows calls that device a terminal."""
    done = subprocess.run([*INLAY, "verify", home], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8")
    assert f"{home} is not a bundle" in done.stderr


def test_a_tools_crash_is_called_one(home):
    with pytest.raises(inlay.VendorError, match=r"The tool crashed \(exception 0xC0000005\)"):
        run_module("The tool", "timeit", ["import os; os._exit(0xC0000005 - 2**32)"], home)


@pytest.mark.compiler
def test_ctrl_c_ends_a_build_and_its_compiler_and_leaves_nothing(tmp_path):
    model = networks.saved(networks.perceptron, tmp_path)
    before = set(tmp_path.iterdir())
    build = [*INLAY, "build", model, "--target", "snapdragon-x-elite", "-o", tmp_path / "bundle"]
    command = [sys.executable, "-c", PRESS_CTRL_C, tmp_path / ".bundle.inlay-new", *build]
    done = subprocess.run(command, creationflags=subprocess.CREATE_NO_WINDOW, capture_output=True, encoding="utf-8")
    assert (done.returncode, set(tmp_path.iterdir())) == (130, before), done.stderr
    assert "interrupted; nothing was left half written" in done.stderr
