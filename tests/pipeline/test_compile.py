"""`inlay compile`, and the code that opens compiled graphs on a device."""

import json
import sys

import pytest

import inlay
from inlay import cache
from inlay.backends.qnn import child, provider
from inlay.backends.qnn.binary import read_binary_info
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from tests.support.commands import cli_json
from tests.support.folders import edit_json, snapshot
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.logits import bundle_logits, worst_sqnr
from tests.support.vendors import needs_emulator

TOKENS = random_tokens(CONTEXT)


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def htp_for_the_hardware(monkeypatch):
    """A stand-in for a device: the HTP's compiler and emulator take the place of its NPU and of its GPU."""
    real_options = provider.provider_options
    monkeypatch.setattr(provider, "has_hardware", lambda backend: True)
    monkeypatch.setattr(provider, "provider_options", lambda backend, target: real_options("npu", target))


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_another_chip_gets_the_bundle_that_a_build_for_it_would(model, bundle, tmp_path):
    report = cli_json("compile", bundle, "--target", "SM8750")
    assert (report["target"], report["placement"]["cpu_nodes"]) == ("snapdragon-8-elite", 0)
    assert "calibrate and quantize" not in report["seconds"]
    assert read_binary_info(bundle / "part0_qnn.bin").htp_arch == 79
    assert cache.describe(clear=True).freed_bytes
    build(model, tmp_path / "direct", target="SM8750")
    assert snapshot(bundle) == snapshot(tmp_path / "direct")


@pytest.mark.compiler
def test_compile_says_what_the_build_cache_held(model, tmp_path, empty_cache):
    build(model, tmp_path / "bundle")
    assert [compile_bundle(tmp_path / "bundle", chip).reused_steps for chip in ("SM8650", "SC8380XP")] == [0, 1]


@pytest.mark.slow
def test_verification_goes_stale_and_the_users_settings_stay(bundle):
    def tune(config):
        config["search"]["top_k"] = 7
        stage = config["model"]["decoder"]["pipeline"][0]["part0_decode"]
        stage["session_options"]["provider_options"][0]["qnn"]["htp_performance_mode"] = "burst"

    inlay.verify(bundle, tokens=10, on="cpu")
    edit_json(bundle / "genai_config.json", tune)
    (bundle / "part0_qnn.bin").write_bytes(b"a damaged binary is no obstacle")
    compile_bundle(bundle, "SM8650")
    config = read(bundle / "genai_config.json")
    qnn = config["model"]["decoder"]["pipeline"][0]["part0_decode"]["session_options"]["provider_options"][0]["qnn"]
    assert (config["search"]["top_k"], qnn["htp_performance_mode"], qnn["soc_model"]) == (7, "burst", "57")
    assert [entry["stale"] for entry in read(bundle / "inlay.json")["verified"]] == [True]
    inlay.verify(bundle, tokens=10, on="cpu")
    assert [entry["stale"] for entry in read(bundle / "inlay.json")["verified"]] == [False]


@pytest.mark.usefixtures("empty_cache")
def test_a_failed_compile_changes_nothing(bundle, monkeypatch):
    before = snapshot(bundle)
    monkeypatch.setattr(child, "WORKER_COMMAND", (sys.executable, "-c", "raise SystemExit(9)"))
    with pytest.raises(inlay.VendorError, match="exit status 9"):
        compile_bundle(bundle, "SM8650")
    assert snapshot(bundle) == before
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_device_export_cannot_be_compiled_again(bundle, tmp_path):
    export(bundle, tmp_path / "app", "device")
    with pytest.raises(inlay.InputError, match="no portable graphs"):
        compile_bundle(tmp_path / "app")


@pytest.mark.slow
@needs_emulator
@pytest.mark.usefixtures("htp_for_the_hardware")
@pytest.mark.parametrize("precision", ["fp16", "w4a16"])
def test_a_gpu_bundle_is_finished_with_one_shared_binary(model, precision, tmp_path):
    bundle = tmp_path / "bundle"
    assert not build(model, bundle, backend="gpu", precision=precision).compiled
    stages = read(bundle / "genai_config.json")["model"]["decoder"]["pipeline"][0]
    assert stages["part0_prefill"]["filename"] == "portable/part0_prefill.onnx"
    # Not yet compiled, the device compiles as it loads. This runs the graphs in true fp16.
    assert worst_sqnr(bundle_logits(bundle, TOKENS, "device"), bundle_logits(bundle, TOKENS, "cpu")) > 35

    result = compile_bundle(bundle)
    assert (result.compiled, result.placement.cpu_nodes) == (True, 0)
    assert [path.name for path in bundle.glob("*.bin")] == ["part0_qnn.bin"]
    assert len(read_binary_info(bundle / "part0_qnn.bin").graphs) == 2
    stages = read(bundle / "genai_config.json")["model"]["decoder"]["pipeline"][0]
    assert [stages[name]["filename"] for name in ("part0_prefill", "part0_decode")] == [
        "part0_prefill.onnx",
        "part0_decode.onnx",
    ]


@pytest.mark.slow
@needs_emulator
@pytest.mark.usefixtures("htp_for_the_hardware")
def test_a_session_on_a_device_runs_the_shipped_binary(model, tmp_path):
    """With one graph, which is as much of a shipped binary as x86 can load."""
    build(model, tmp_path / "bundle", prefill_length=1)
    export(tmp_path / "bundle", tmp_path / "app", "device")
    with inlay.Session(tmp_path / "app") as session, inlay.Session(tmp_path / "bundle", on="emulator") as emulated:
        assert session.on == "device"
        assert list(session.generate("hi", max_tokens=8)) == list(emulated.generate("hi", max_tokens=8))
    (tmp_path / "app/part0_qnn.bin").write_bytes(b"short")
    with pytest.raises(inlay.InputError, match=r"part0_qnn\.bin has 5 bytes"):
        inlay.Session(tmp_path / "app")
