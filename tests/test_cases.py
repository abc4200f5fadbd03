"""Fragments of real models that give people trouble on an NPU. They are outside data, and are skipped without it."""

import json
import os
from pathlib import Path

import pytest

from helpers import needs_emulator
from networks import build, worst_sqnr

FOLDER = Path(os.environ.get("INLAY_CASES", Path(__file__).parents[2] / "shared" / "cases"))
CASES = json.loads((FOLDER / "cases.json").read_text()) if FOLDER.is_dir() else {}
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="there is no folder of cases; INLAY_CASES names one"))


@needs_emulator
@pytest.mark.parametrize("name", list(CASES) or [ABSENT])
@pytest.mark.slow
def test_a_case(name, tmp_path):
    built = build(FOLDER / f"{name}.onnx", output=tmp_path / "bundle", shape=CASES[name].get("shape"))
    assert worst_sqnr(built) >= 30
    assert built.placement.partitions == 1
    assert bool(built.placement.fallbacks) == (CASES[name]["expect"] == "explained")
    assert all(node.reason for node in built.placement.fallbacks)
