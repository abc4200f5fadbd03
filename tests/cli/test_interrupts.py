"""An interrupt is reported as one, whatever the library in which it lands makes of it."""

import subprocess
import sys

import pytest

COMMAND = """
import signal, sys, inlay
from inlay.cli import interrupts, process

def interrupted(number):
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        pass

class InterruptedAsItIsFreed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.{at_start})
interrupts.install_handlers()
with process.working(as_json=False, uses_vendor=False):
    {body}
"""


def run(body, at_start="default_int_handler"):
    program = COMMAND.format(body=body, at_start=at_start)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("interrupted(signal.SIGINT); raise ImportError('initialization failed')", 130),
        ("interrupted(signal.SIGINT); raise inlay.InputError('the model is broken.', 'mend it')", 130),
        ("interrupted(signal.SIGTERM); raise ImportError('initialization failed')", 143),
        ("InterruptedAsItIsFreed(); raise ValueError('no match')", 130),
    ],
)
def test_an_interrupt_that_became_an_error(body, status):
    done = run(body)
    assert done.returncode == status
    assert done.stderr.splitlines() == [
        "error: interrupted; nothing was left half written.",
        "next:  run the command again",
    ]


def test_a_command_that_goes_on_after_an_interrupt_reports_its_later_error():
    done = run("interrupted(signal.SIGINT); interrupts.forget(); raise inlay.InputError('no photo.', 'name one')")
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, "error: no photo.")


def test_a_background_job_goes_on_ignoring_ctrl_c():
    done = run("signal.raise_signal(signal.SIGINT); print('finished')", at_start="SIG_IGN")
    assert (done.returncode, done.stdout) == (0, "finished\n")
