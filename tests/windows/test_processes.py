"""Streams, signals and exit statuses, which Windows has its own ways with."""

import subprocess
import sys

import pytest

import inlay
from inlay.tool import run_module
from tests.support import networks
from tests.support.commands import INLAY

# Ctrl-C goes to every process of a console, so this runs in a console of its own. It waits until the compiler has
# gone to the staged bundle, as Wine's CreateProcess never returns if Ctrl-C kills the process that it is still making.
PRESS_CTRL_C = """
import contextlib, os, signal, sys, time, psutil
signal.signal(signal.SIGINT, lambda *_: None)
staged, *arguments = sys.argv[1:]
command = psutil.Popen(arguments)
def is_compiling():
    with contextlib.suppress(psutil.Error, OSError):  # A process that is starting has no folder yet.
        return any(os.path.samefile(child.cwd(), staged) for child in command.children())
while command.poll() is None and not is_compiling():
    time.sleep(0.05)
os.kill(0, signal.CTRL_C_EVENT)
sys.exit(command.wait())
"""

CTRL_C_AFTER_A_TOOLS_DEATH = """
import signal, threading, inlay
from inlay.cli import interrupts, process
interrupts.install_handlers()
with process.working(as_json=False):
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    raise inlay.VendorError("The tool crashed (exception 0xC000013A).", "see its log")
"""


def in_its_own_console(command):
    return subprocess.run(command, creationflags=subprocess.CREATE_NO_WINDOW, capture_output=True, encoding="utf-8")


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
    done = in_its_own_console(command)
    assert (done.returncode, set(tmp_path.iterdir())) == (130, before), done.stderr
    assert "interrupted; nothing was left half written" in done.stderr


def test_a_tool_that_hears_ctrl_c_first_is_not_said_to_have_crashed():
    done = in_its_own_console([sys.executable, "-c", CTRL_C_AFTER_A_TOOLS_DEATH])
    assert (done.returncode, "crashed" in done.stderr) == (130, False), done.stderr
