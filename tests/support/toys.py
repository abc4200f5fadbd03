"""Run the commands with the toy tasks and vendors, as if those lay in the source."""

import json
import subprocess
import sys

from tests.support.places import ROOT

TOYS = ROOT / "tests/toys"
WITH_TOYS = f"""
import inlay.backends, inlay.cli, inlay.tasks
inlay.backends.__path__.append({str(TOYS / "backends")!r})
inlay.tasks.__path__.append({str(TOYS / "tasks")!r})
inlay.cli.main()
"""


def toy_cli(*arguments):
    return subprocess.run([sys.executable, "-c", WITH_TOYS, *map(str, arguments)], capture_output=True, text=True)


def toy_json(*arguments):
    done = toy_cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
