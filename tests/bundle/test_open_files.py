"""Windows renames no folder in which a file is open or mapped. Linux and Wine do, so the process is asked here."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from inlay.bundle import staging
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from tests.support import networks
from tests.support.language_models import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings as Linux gives them")


@pytest.fixture
def held_at_each_rename(monkeypatch):
    held = []
    rename = staging._rename

    def recording(source, destination):
        process = psutil.Process()
        paths = [Path(file.path) for file in (*process.open_files(), *process.memory_maps())]
        held.append([path.name for path in paths if path.is_relative_to(source)])
        rename(source, destination)

    monkeypatch.setattr(staging, "_rename", recording)
    return held


def test_a_mapped_file_is_seen(held_at_each_rename, tmp_path):
    with staging.staged(tmp_path / "bundle", lambda _: None) as folder:
        mapped = np.memmap(folder / "weights.data", mode="w+", shape=8)
    assert set(held_at_each_rename[0]) == {Path(mapped.filename).name}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["network", "language model"])
def test_no_command_holds_a_file_of_a_folder_that_it_swaps(kind, model, held_at_each_rename, tmp_path):
    if kind == "network":
        built = networks.build(networks.saved(networks.with_cpu_middle, tmp_path))
    else:
        built = build(model, tmp_path / "bundle")
    compile_bundle(built.output)
    export(built.output, tmp_path / "export", "device")
    assert held_at_each_rename == [[]] * 4
