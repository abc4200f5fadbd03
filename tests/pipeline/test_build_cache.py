"""Finished steps are kept and reused, parts compile side by side, and a build that cannot fit says so first."""

import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import inlay
from inlay import cache, resources
from inlay.backends.qnn import binaries, child, decoder_policy
from inlay.quantize.decoder.npu import NpuQuantizer
from tests.support import tiny
from tests.support.commands import cli_json
from tests.support.folders import edit_json, snapshot
from tests.support.language_models import CONTEXT, PREFILL, build

pytestmark = pytest.mark.usefixtures("empty_cache")

DIES_IN_THE_SECOND_LAYER = f"""
import os, sys, inlay
from inlay.quantize.decoder.npu import NpuQuantizer

layer = NpuQuantizer.layer
NpuQuantizer.layer = lambda quantizer, index: os._exit(9) if index else layer(quantizer, index)
inlay.build(sys.argv[1], output=sys.argv[2], target="snapdragon-x-elite", context_length={CONTEXT},
            prefill_length={PREFILL})
"""


@pytest.fixture
def layers_run(monkeypatch):
    run, layer = [], NpuQuantizer.layer
    monkeypatch.setattr(NpuQuantizer, "layer", lambda quantizer, index: run.append(index) or layer(quantizer, index))
    return run


@pytest.mark.slow
def test_a_killed_build_goes_on_where_it_stopped(built, model, tmp_path, layers_run, empty_cache, monkeypatch):
    bundle, expected = tmp_path / "bundle", snapshot(Path(built.output))
    assert subprocess.run([sys.executable, "-c", DIES_IN_THE_SECOND_LAYER, model, bundle]).returncode == 9
    assert (build(model, bundle).reused_steps, layers_run) == (2, [1])
    assert snapshot(bundle) == expected
    assert list(tmp_path.iterdir()) == [bundle]

    assert (build(model, tmp_path / "other chip", target="SM8650").reused_steps, layers_run) == (4, [1])

    monkeypatch.setattr(child, "WORKER_COMMAND", (sys.executable, "-c", "raise SystemExit(9)"))
    (step,) = empty_cache.rglob("layer1.npz")
    damaged = bytearray(step.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    step.write_bytes(damaged)
    assert (build(model, bundle).reused_steps, layers_run) == (1, [1, 0, 1])
    assert snapshot(bundle) == expected


@pytest.mark.slow
def test_content_decides_and_not_the_folder(model, tmp_path):
    def reused(**options):
        return build(copy, tmp_path / "bundle", backend="gpu", **options).reused_steps

    build(model, tmp_path / "bundle", backend="gpu")
    copy = shutil.copytree(model, tmp_path / "copy")
    assert (reused(), reused(prefill_length=4), reused(precision="w4a16"), reused(context_length=32)) == (4, 4, 0, 0)
    tiny.write_model(copy, seed=1)
    assert reused() == 0
    edit_json(copy / "config.json", lambda config: config.update(rope_theta=99.0))
    assert reused() == 0


def keep(name):
    with cache.entry(name) as entry:
        had = entry.has("step")
        entry.save("step", {"x": np.zeros(1000, np.uint8)})
    time.sleep(0.02)  # File times are coarse.
    return had


def test_the_longest_unused_goes_at_the_limit(monkeypatch):
    monkeypatch.setenv("INLAY_CACHE_GB", "3e-6")
    assert [keep(name) for name in "abacab"] == [False, False, True, False, True, False]
    monkeypatch.setenv("INLAY_CACHE_GB", "0")
    assert [keep(name) for name in "dd"] == [False, False]
    monkeypatch.setenv("INLAY_CACHE_GB", "lots")
    with pytest.raises(inlay.InputError, match="INLAY_CACHE_GB is 'lots'"):
        keep("a")


@pytest.mark.slow
def test_clearing_spares_a_running_build_and_the_users_files(empty_cache):
    keep("idle")
    (mine := empty_cache / "builds" / "mine").mkdir()
    with cache.entry("busy") as busy:
        busy.save("step", {"x": np.zeros(5)})
        report = cli_json("cache", "--clear")
        assert (report["entries"], report["freed_bytes"] > 1000, busy.has("step")) == (1, True, True)
    assert mine.exists()


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INLAY_CACHE_DIR", str(tmp_path / "file"))
    assert [keep("a"), keep("a")] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "expected"), [(2**40, 2), (400 * 2**20, 1)])
def test_parts_compile_side_by_side_where_memory_allows(memory, expected, model, tmp_path, monkeypatch):
    running, most, lock = [], [], threading.Lock()

    def stand_in(job, *others):
        with lock:
            running.append(job)
            most.append(len(running))
        time.sleep(0.3)
        running.remove(job)
        raise inlay.VendorError("enough", "")

    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    monkeypatch.setattr(resources, "cores", lambda: 2)
    monkeypatch.setattr(resources, "free_memory", lambda **_: memory)
    monkeypatch.setattr(binaries, "compile_job", stand_in)
    with pytest.raises(inlay.VendorError, match="enough"):
        build(model, tmp_path / "bundle")
    assert max(most) == expected


@pytest.mark.slow
def test_one_part_that_fails_ends_the_others(model, tmp_path, monkeypatch):
    script = "import sys, time; sys.exit(7) if 'part1_qnn' in sys.stdin.read() else time.sleep(600)"
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    monkeypatch.setattr(resources, "cores", lambda: 2)
    monkeypatch.setattr(child, "WORKER_COMMAND", (sys.executable, "-c", script))
    with pytest.raises(inlay.VendorError, match=r"part1_qnn.*exit status 7"):
        build(model, tmp_path / "bundle")
    assert not [each for each in psutil.Process().children() if script in each.cmdline()]


@pytest.mark.compiler
def test_too_little_memory_is_said_before_any_work(model, tmp_path, layers_run, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda **_: 100 * 2**20)
    with pytest.raises(inlay.InputError, match=r"compiling this model needs about 0\.\d GiB .* 0\.1 GiB are free"):
        build(model, tmp_path / "bundle")
    assert (layers_run, list(tmp_path.iterdir())) == ([], [])


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 5000\n")
    monkeypatch.setattr(resources, "_CONTROL_GROUPS", [(tmp_path / "memory.max", "anon")])
    (tmp_path / "memory.max").write_text("9000\n")
    assert resources.free_memory() == 8000
    (tmp_path / "memory.max").write_text("max\n")
    assert resources.free_memory() > 2**20


@pytest.mark.compiler
def test_a_full_disk_under_the_cache_is_said_before_any_work(model, tmp_path, layers_run, empty_cache, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    full = usage._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full if Path(path).is_relative_to(empty_cache) else usage)
    with pytest.raises(inlay.InputError, match="inlay cache --clear"):
        build(model, tmp_path / "bundle")
    assert layers_run == []
