"""Programs that follow an earlier release's manual still work, on bundles that it wrote. They are outside data."""

import subprocess
import sys

import pytest

from tests.support.places import SHARED
from tests.support.vendors import needs_emulator, needs_micro


@pytest.mark.slow
@needs_emulator
@needs_micro
@pytest.mark.parametrize("name", ["program.py", "program2.py"])
def test_a_program_written_against_a_release(name):
    program = SHARED / "released" / name
    if not program.parent.exists():
        pytest.skip(f"there is no {program.parent}")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "stored results hold" in done.stdout
