"""Ethos-U and Neutron from end to end, with the real Vela and LiteRT."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.pipeline.compile import compile_bundle
from inlay.targets.rule import Objection, Rule, RuleSet
from inlay.tflite.flatbuffer import load
from tests.support import networks, neutron_stand_in
from tests.support.commands import cli, cli_json
from tests.support.folders import snapshot
from tests.support.places import ROOT, SHARED
from tests.support.tflite_files import DRAFTS, classifier, quotient, saved
from tests.support.vendors import needs_micro

pytestmark = needs_micro
MLPERF = SHARED / "data/mlperf-tiny"
NAMES = ["conv_2d_0", "depthwise_conv_2d_1", "add_2", "max_pool_2d_3", "reshape_4", "fully_connected_5", "softmax_6"]


def build(model, target, **options):
    return networks.build(model, target=target, precision=None, **options)


def edited(name, folder, old, new):
    text = cli("targets", name, "--toml").stdout
    assert old in text
    (folder / "chip.toml").write_text(text.replace(old, new))
    return folder / "chip.toml"


@pytest.fixture
def model(tmp_path):
    return saved(classifier, tmp_path)


@pytest.mark.slow
def test_every_command_works_on_an_ethos_u(model, tmp_path):
    bundle, data = tmp_path / "bundle", model.with_suffix(".npz")
    checked = cli_json("check", model, "--target", "ethos-u55-128", "--require-npu")
    assert [(node["name"], node["place"]) for node in checked["nodes"]] == [(f"model/{n}:0", "npu") for n in NAMES]
    assert (checked["nodes"][0]["op"], checked["decided_by"]) == ("CONV_2D", "rules and compiler")
    built = cli_json("build", model, "--target", "ethos-u55-128", "--calibration", data, "-o", bundle)
    assert (built["compiled"], built["placement"]["fallbacks"], built["placement"]["partitions"]) == (True, [], 1)
    assert [operator.code for operator in load(bundle / "npu_model.tflite").operators] == ["ethos-u"]
    estimate = cli_json("bench", bundle)["estimate"]
    assert estimate == built["estimate"]
    assert min(estimate["cycles"], estimate["sram_bytes"], estimate["flash_bytes"]) > 100
    verified = cli_json("verify", bundle, "--input", data, "--min-sqnr", 25)
    assert (verified["ran_on"], "LiteRT's reference kernels" in verified["ran"]) == ("cpu", True)
    assert {layer["name"] for layer in verified["layers"]} >= {"model/conv_2d_0:0", "model/softmax_6:0"}
    assert min(layer["own_db"] for layer in verified["layers"]) > 25
    cli_json("run", bundle, "--input", data, "--output", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["model/softmax_6:0"].sum(-1), 1, atol=0.02)
    assert cli("run", bundle, "--input", data, "--output", tmp_path / "out.npz", "--on", "emulator").returncode == 3
    assert compile_bundle(bundle, "ethos-u55-32").estimate.cycles > estimate["cycles"]
    with pytest.raises(inlay.InputError, match="another kind of file"):
        compile_bundle(bundle, "x-elite")


@pytest.mark.compiler
def test_a_session_takes_the_models_own_layout_from_any_thread(tmp_path):
    def image_to_image(s):
        return s.op("Relu", s.op("Conv", s.input([1, 3, 6, 9]), s.weight(5, 3, 3, 3)))

    model = networks.saved(image_to_image, tmp_path)
    built, samples = build(model, "imxrt700"), networks.all_samples(model)
    assert networks.worst_sqnr(built, on="cpu") > 30
    with inlay.Session(built.output) as session, ThreadPoolExecutor(8) as pool:
        serial = list(map(session.run, samples))
        assert serial[0]["Relu1_0"].shape == (1, 5, 4, 7)
        np.testing.assert_equal(list(pool.map(session.run, samples * 20)), serial * 20)


@pytest.mark.slow
def test_an_int8_model_takes_its_integers_or_real_numbers_on_any_chip(model, tmp_path):
    int8 = shutil.copy(Path(build(model, "imxrt700").output, "portable/model.tflite"), tmp_path / "int8.tflite")
    (edge,), integers = load(int8).inputs, np.random.default_rng(0).integers(-128, 128, (1, 12, 12, 3), np.int8)
    for target in ("imx93", "x-elite"):
        with inlay.Session(inlay.build(int8, target=target, output=tmp_path / target).output, on="cpu") as session:
            real = (integers.astype(np.float32) - edge.zero_point) * edge.scale
            np.testing.assert_equal(session.run({"in0": integers}), session.run({"in0": real}))


@pytest.mark.slow
def test_an_operator_on_the_cpu_is_named_and_its_missing_cycles_are_said(tmp_path):
    built = build(saved(quotient, tmp_path), "ethos-u55-128")
    (fallback,) = built.placement.fallbacks
    assert (fallback.name, fallback.op, fallback.rule) == ("model/div_1:0", "DIV", "ethos_operator")
    for warnings in (built.warnings, cli_json("bench", built.output)["warnings"]):
        assert any("as 0 cycles" in warning for warning in warnings)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("rules_take_it", [True, False])
def test_vela_has_the_last_word(rules_take_it, monkeypatch, tmp_path):
    wrong = [] if rules_take_it else [Objection(Rule("wrong", "No.", "nothing"), "")]
    monkeypatch.setattr(RuleSet, "objections", lambda *_: wrong)
    model = saved(DRAFTS["to space"], tmp_path)
    assert [node.place for node in inlay.check(model, target="imx93").nodes] == ["npu", "cpu"]
    (fallback,) = build(model, "imx93").placement.fallbacks
    assert fallback.op == "DEPTH_TO_SPACE"
    assert fallback.reason.startswith("Vela leaves its DEPTH_TO_SPACE on the CPU: ") == rules_take_it


@pytest.mark.slow
def test_chips_side_by_side(tmp_path):
    arguments = [
        "check",
        saved(DRAFTS["gelu"], tmp_path),
        "--target",
        "imxrt700",
        "--target",
        "imx93",
        "--target",
        "x-elite",
    ]
    report = cli_json(*arguments, "--require-npu", status=1)
    assert [(each["target"], each["passed"]) for each in report["targets"]] == [
        ("imxrt700", False),
        ("imx93", True),
        ("snapdragon-x-elite", True),
    ]
    (row,) = (line for line in cli(*arguments).stdout.splitlines() if line.startswith("GELU"))
    assert row.split()[1:] == ["model/gelu_1:0", "CPU", "[neutron_operator]", "npu", "npu"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_exported_array_compiles_and_is_the_file(tmp_path):
    model, out = saved(quotient, tmp_path, "8 bit"), tmp_path / "out"
    exported = cli_json("export", build(model, "imx93").output, "-o", out, "--for", "device")
    assert exported["operators"] == ["DIV", "ethos-u"]
    (out / "main.cc").write_text("""
        #include <cstdint>
        #include <cstdio>
        #include "m8_bit_model.h"
        struct { int count = 0; void AddEthosU() { ++count; } void AddDiv() { ++count; } } resolver;
        int main() {
          M8_BIT_MODEL_REGISTER(resolver);
          fwrite(m8_bit_model, 1, m8_bit_model_len, stdout);
          return (uintptr_t)m8_bit_model % 16 || resolver.count != M8_BIT_MODEL_OPERATORS
              || M8_BIT_MODEL_INPUT_0_SCALE <= 0;
        }""")
    subprocess.run(["g++", "-Wall", "-Werror", "main.cc", "-x", "c", "m8_bit_model.c"], cwd=out, check=True)
    assert subprocess.check_output([out / "a.out"]) == (out / "npu_8_bit.tflite").read_bytes()


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("chip", "old", "new", "message"),
    [
        (
            "ethos-u55-128",
            "sram_kb = 4096",
            "sram_kb = 1",
            r'too large.* KiB of SRAM, and "sram_kb" of ethos-u55-128 is 1',
        ),
        ("imx93", "flash_kb = 1048576", "flash_kb = 1", "too large.* KiB of DRAM"),
        ("imxrt700", "flash_kb = 65536", "flash_kb = 1", "too large.* KiB of flash"),
        ("imxrt700", "num_macs = 8", "num_mac = 8", '"num_macs" is missing; "num_mac" is not a setting'),
        ("imxrt700", "num_macs = 8", "num_macs = 0", '"num_macs" is 0'),
        ("imxrt700", "Neutron-C", "Neutron-S", "Neutron-S.*only for Neutron-C with N3"),
        ("imxrt700", "N3", "N1", "N1.*only for Neutron-C with N3"),
        ("imx93", "num_macs = 256", "num_macs = 100", "Ethos-U65 has one of 256, 512"),
        ("imx93", "High_End", "Top", '"system_config" of imx93 .* Vela does not have'),
    ],
)
def test_a_spec_that_cannot_work_is_refused_with_the_cause(chip, old, new, message, tmp_path):
    model = saved(lambda d: d.conv(d.input(1, 32, 32, 3), 64), tmp_path)
    with pytest.raises(inlay.InputError, match=message):
        build(model, edited(chip, tmp_path, old, new))
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_options_that_a_microcontroller_lacks_are_refused(model, tmp_path):
    with pytest.raises(inlay.InputError, match="w8a8 or w8a16 only"):
        inlay.build(model, target="imx93", precision="fp16", output=tmp_path / "bundle")
    with pytest.raises(inlay.InputError, match="w8a8 only"):
        inlay.build(model, target="imxrt700", precision="w8a16", output=tmp_path / "bundle")
    with pytest.raises(inlay.InputError, match="add --calibration"):
        inlay.build(model, target="imx93", output=tmp_path / "bundle")


@pytest.mark.slow
def test_without_the_converter_a_neutron_bundle_is_finished_later(model, monkeypatch, tmp_path):
    built = build(model, "imxrt700")
    assert (built.compiled, built.placement.npu_nodes, "`inlay compile`" in built.warnings[-1]) == (False, 7, True)
    assert cli("compile", built.output).returncode == 3
    neutron_stand_in.install(tmp_path / "site", monkeypatch)
    before = snapshot(tmp_path / "bundle")
    with monkeypatch.context() as crashing:
        crashing.setenv("CONVERTER_CRASHES", "1")
        with pytest.raises(inlay.VendorError, match="NXP's converter crashed"):
            compile_bundle(built.output)
    assert snapshot(tmp_path / "bundle") == before
    finished = compile_bundle(built.output)
    assert (finished.compiled, [each.name for each in finished.placement.fallbacks]) == (True, ["model/softmax_6:0"])
    assert cli_json("export", built.output, "-o", tmp_path / "out", "--for", "device")["operators"] == [
        "NeutronGraph",
        "SOFTMAX",
    ]


@pytest.mark.compiler
def test_a_bundle_that_moves_to_another_vendor_is_held_to_its_rules(monkeypatch, tmp_path):
    def grouped(s):
        return s.op("Conv", s.input([1, 8, 8, 8]), s.weight(8, 4, 1, 1), group=2)

    def product(s):
        return s.op("MatMul", s.op("Sigmoid", s.input([8, 8])), s.input([8, 8]))

    neutron_stand_in.install(tmp_path / "site", monkeypatch)
    built = build(networks.saved(product, tmp_path), "imx93")
    before = snapshot(tmp_path / "bundle")
    with pytest.raises(inlay.InputError, match="quantized for imx93, and on imxrt700 both sides of a product"):
        compile_bundle(built.output, "imxrt700")
    assert snapshot(tmp_path / "bundle") == before
    moved = compile_bundle(build(networks.saved(grouped, tmp_path), "imx93").output, "imxrt700")
    assert (
        "1 of the operators break the rules of imxrt700, such as this one: There must be one group" in moved.warnings[0]
    )


@pytest.mark.slow
def test_where_the_converter_is_installed_the_spec_is_read_from_it(monkeypatch, tmp_path):
    neutron_stand_in.install(tmp_path, monkeypatch, "3.0.1")
    for name, macs in (("imxrt700", 16), ("imxrt900", 32)):
        (spec,) = cli_json("targets", name)["targets"]
        assert (spec["name"], spec["num_macs"], spec["converter_version"]) == (name, macs, "3.0.1")
    assert "Neutron-S" in cli("targets", "imx943").stderr
    assert "there is no target" in cli("targets", "imx1").stderr


@pytest.mark.slow
@pytest.mark.skipif(not MLPERF.is_dir(), reason="needs MLPerf Tiny's files")
def test_mlperf_tiny_is_as_good_as_its_published_files():
    done = subprocess.run([sys.executable, ROOT / "benchmarks/micro.py", MLPERF], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
