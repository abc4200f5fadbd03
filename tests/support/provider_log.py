"""Read what the real QNN provider logs about power."""

import os
import re
import subprocess
import sys


def provider_log(program, *arguments):
    """What the real provider did with power, between the program's own marks."""
    opening = "import inlay, numpy, sys, threading\ndef mark(text): print('mark:', text, file=sys.stderr, flush=True)\n"
    command, environment = (
        [sys.executable, "-c", opening + program, *arguments],
        os.environ | {"INLAY_PROVIDER_LOG": "1"},
    )
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    patterns = (
        r"mark: (\w+)|performance mode to: (\w+)|latency to: (\d+)|Infrastructure(Create|Destroy)PowerConfigId done"
    )
    assert "performance mode is the same as last set (burst)" not in done.stderr
    return " ".join("".join(groups) for groups in re.findall(patterns, done.stderr))
