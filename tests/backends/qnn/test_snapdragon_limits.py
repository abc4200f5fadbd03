"""What a Snapdragon cannot do is said before it is tried: its memory, its age, and compiling on one."""

import dataclasses
import os
import platform

import pytest

import inlay
from inlay.backends.qnn import machine, provider
from inlay.backends.qnn.memory import load_warnings, reused_io_options
from inlay.bundle.folder import Bundle
from inlay.pipeline.compile import compile_bundle
from tests.support import networks
from tests.support.commands import cli, cli_json
from tests.support.language_models import build
from tests.support.vendors import needs_emulator


def test_build_and_bench_give_a_decoders_memory(built):
    memory = built.memory
    report = cli_json("bench", built.output)
    assert report["memory"] == dataclasses.asdict(memory)
    assert 0 < memory.cache == report["estimate"]["cache_bytes"] < memory.inputs_and_outputs
    assert memory.total == memory.weights + memory.cache + memory.inputs_and_outputs + memory.spill < memory.limit


@pytest.mark.slow
def test_a_bundle_that_the_chip_cannot_map_is_warned_of(tmp_path):
    (tmp_path / "small.toml").write_text(inlay.Target.load("x-elite").model_copy(update={"mappable_mb": 1}).to_toml())
    model = networks.saved(lambda s: networks.perceptron(s, width=1024), tmp_path)
    result = networks.build(model, target=tmp_path / "small.toml")
    assert 2 * 1024**2 <= result.memory.weights < 1.1 * 2 * 1024**2
    assert any("Expect it not to load" in warning for warning in result.warnings)
    done = cli("bench", result.output)
    assert "device memory" in done.stdout
    assert "Expect it not to load" in done.stderr

    manifest = Bundle.open(result.output).manifest
    chip = inlay.Target.load("x-elite").model_copy(update={"mappable_mb": 3})
    binaries = list(manifest.compiled.memory.values())
    assert not list(load_warnings(manifest, binaries, chip))
    assert "error 1002" in next(load_warnings(manifest, binaries * 2, chip))


@pytest.mark.slow
def test_only_a_decoder_past_the_limit_tells_qnn_that_its_cache_is_reused(model, tmp_path):
    manifest = Bundle.open(build(model, tmp_path / "bundle", draft_length=4).output).manifest
    chip = inlay.Target.load("x-elite")
    assert reused_io_options(manifest, chip) == {}
    assert reused_io_options(manifest, chip.model_copy(update={"mappable_mb": 0})) == {"htp_reused_io_limit_mb": "1"}


@pytest.mark.slow
def test_shared_weights_on_an_old_hexagon_are_warned_of(bundle, built):
    assert any("needs Hexagon v73" in each for each in compile_bundle(bundle, "snapdragon-8-gen-1").warnings)
    assert not any("v73" in each for each in built.warnings)


@pytest.mark.slow
@needs_emulator
def test_a_move_to_an_older_hexagon_is_checked_on_its_emulator(tmp_path):
    def normalised(s):
        return s.op("LayerNormalization", networks.perceptron(s), s.weight(64), s.weight(64))

    plain = networks.build(networks.saved(networks.perceptron, tmp_path), output=tmp_path / "plain")
    assert "the emulator of snapdragon-888 gives" in compile_bundle(plain.output, "snapdragon-888").verdict_reason
    wide_scales = networks.build(networks.saved(normalised, tmp_path))
    with pytest.raises(inlay.VendorError, match=r"quantized for snapdragon-x-elite.\nnext: build it again"):
        compile_bundle(wide_scales.output, "snapdragon-888")


@pytest.fixture
def on_arm(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")


@pytest.mark.slow
@pytest.mark.usefixtures("on_arm")
def test_an_arm_machine_with_no_npu_says_so(model, tmp_path, monkeypatch):
    monkeypatch.setattr(provider, "_devices", lambda _kind: [])
    with pytest.raises(inlay.VendorError, match=r"Arm machine has no Qualcomm NPU.*\n.*x86-64"):
        build(model, tmp_path / "bundle")


@pytest.mark.compiler
@pytest.mark.usefixtures("on_arm")
def test_a_snapdragon_compiles_only_for_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "processor_name", lambda: "Snapdragon(R) X 12-core X1E80100 @ 3.40 GHz")
    with pytest.raises(inlay.VendorError, match="compiles only for that chip"):
        networks.build(networks.saved(networks.perceptron, tmp_path), target="SM8650")


def test_the_wheels_own_dsp_library_comes_before_any_other(tmp_path, monkeypatch):
    (other := tmp_path / "libQnnHtpV73Skel.so").touch()
    monkeypatch.setenv(provider.DSP_PATH, str(tmp_path))
    assert (provider.dsp_library(73), provider.dsp_library(75)) == (other, None)
    for _ in range(2):
        provider._put_own_dsp_libraries_first(provider.plugin())
    assert os.environ[provider.DSP_PATH].split(";") == [str(provider.plugin().LIB_DIR_FULL_PATH), str(tmp_path)]
