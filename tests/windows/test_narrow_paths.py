"""Qualcomm's provider aborts at a path outside the ANSI code page, which is taken to be 1252 here."""

import locale
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.backends.qnn import narrow_paths
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import Trial
from inlay.backends.qnn.trial import try_graphs
from tests.support import networks, shared_binaries
from tests.support.shared_binaries import GRAPHS, X, weights

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(locale.getencoding() != "cp1252", reason="needs code page 1252")]


@pytest.fixture(scope="module")
def bundle(home):
    """Its graphs share one binary, as a language model's do."""
    return shared_binaries.make_bundle(home / "共享 权重", seed=0)


def run_every_graph(folder):
    with inlay.Session(folder, on="emulator") as session:
        for index in range(len(GRAPHS)):
            found = session.run({f"x{index}": X})[f"y{index}"]
            np.testing.assert_allclose(found, X @ weights(0)[index], atol=0.02)


def keep_short_names_only_in(folder, monkeypatch):
    """Windows keeps them by default only on the system's volume."""
    short_name = narrow_paths.short_name
    monkeypatch.setattr(
        narrow_paths, "short_name", lambda path: short_name(path) if path.is_relative_to(folder) else path
    )


def test_threads_open_it_at_once_and_the_current_folder_stays(bundle):
    start = Path.cwd()
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run_every_graph, bundle) for _ in range(4)]
        while wait(runs, timeout=0.002).not_done:
            assert Path.cwd() == start
    for run in runs:
        run.result()


def test_without_short_names_it_is_opened_from_a_copy_that_does_not_stay(bundle, home, monkeypatch):
    keep_short_names_only_in(home / "临时", monkeypatch)
    run_every_graph(bundle)
    assert list((home / "临时").glob("inlay-*")) == []


def test_a_name_within_the_code_page_needs_no_copy(bundle, tmp_path, monkeypatch):
    keep_short_names_only_in(tmp_path / "nowhere", monkeypatch)
    run_every_graph(shutil.copytree(bundle, tmp_path / "modèle"))


def test_with_no_readable_place_it_is_refused(bundle, tmp_path, monkeypatch):
    keep_short_names_only_in(tmp_path / "nowhere", monkeypatch)
    with pytest.raises(inlay.InputError, match=r"can read neither .* nor the temporary folder"):
        inlay.Session(bundle, on="emulator")


def test_the_compilers_reasons_for_a_refusal_are_read(home):
    model = networks.saved(networks.with_cpu_middle, home, opset=21)
    options = compiler_options("npu", shared_binaries.CHIP)
    (outcome,) = try_graphs([Trial(graph=model.name)], options, home)
    assert any(outcome.refused.values())
