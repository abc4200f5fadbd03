"""A vendor is one folder, and so is a task. Those in `toys` go through the commands as if they lay in the source."""

import json
import re
import string
from pathlib import Path

import numpy as np
import pytest

import inlay
from tests.support import networks
from tests.support.commands import cli
from tests.support.toys import toy_cli, toy_json
from tests.support.vendors import needs_emulator, needs_micro

TELLING_LETTERS = {"English": "thw", "Finnish": "kiä", "Polish": "zcy"}
WORDS = {"thwart": "English", "kiikki": "Finnish", "szczyt": "Polish", "width": "English"}


@pytest.fixture
def speller(tmp_path):
    weights = {
        name: [float(each in letters) for each in string.ascii_lowercase] for name, letters in TELLING_LETTERS.items()
    }
    (tmp_path / "model.spelling").write_text(json.dumps(weights))
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    return tmp_path / "model.spelling", tmp_path / "words.txt"


@pytest.mark.parametrize(
    ("target", "place", "shipped"),
    [
        ("abacus-64", "emulator", "npu.rods"),
        pytest.param("x-elite", "emulator", "npu_qnn.bin", marks=needs_emulator),
        pytest.param("ethos-u55-128", "cpu", "speller_model.c", marks=needs_micro),
    ],
)
@pytest.mark.slow
def test_the_toy_task_on_any_vendor(speller, target, place, shipped, tmp_path):
    model, words = speller
    bundle = tmp_path / "bundle"
    assert [node["place"] for node in toy_json("check", model, "--target", target, "--require-npu")["nodes"]] == ["npu"]
    built = toy_json("build", model, "--target", target, "--precision", "w8a8", "--calibration", words, "-o", bundle)
    assert (built["compiled"], built["precision"], built["placement"]["cpu_nodes"]) == (True, "w8a8", 0)
    verified = toy_json("verify", bundle, "--input", words, "--on", place)
    assert (verified["ran_on"], verified["agreement"]) == (place, 1)
    assert toy_json("run", bundle, "--input", words, "--on", place)["languages"] == list(WORDS.values())
    assert {shipped, "particulars.txt"} <= set(
        toy_json("export", bundle, "-o", tmp_path / "app", "--for", "device")["files"]
    )

    manifest = json.loads((tmp_path / "app/inlay.json").read_text())
    assert manifest["task"] == {"name": "spelling", "languages": list(TELLING_LETTERS)}
    assert (manifest["files"]["particulars.txt"]["role"], manifest["verified"][0]["agreement"]) == ("host", 1)


@pytest.mark.slow
def test_what_the_toys_share_with_every_task_and_vendor(speller, tmp_path):
    model, words = speller
    bundle = tmp_path / "bundle"
    assert re.search(r"name +rods\nabacus-64 +64", toy_cli("targets").stdout)
    assert "whole numbers" in toy_cli("build", model, "--target", "abacus-64", "-o", bundle).stderr
    assert (
        "1 NPU partition"
        in toy_cli("build", model, "--target", "abacus-64", "--calibration", words, "-o", bundle).stdout
    )
    assert re.search(r"agreement +1\.0", toy_cli("verify", bundle, "--input", words).stdout)
    assert toy_json("bench", bundle)["estimate"]["cycles"] == 1
    assert toy_json("bench", bundle, "--on", "emulator", "--runs", 2)["timings"][0]["graph"] == "speller"
    assert "a speller, which takes words" in toy_cli("run", bundle, "--prompt", "hello").stderr
    assert "another kind of file" in toy_cli("compile", bundle, "--target", "x-elite").stderr
    assert "upgrade Inlay" in cli("run", bundle, "--input", words).stderr


@pytest.mark.slow
def test_an_onnx_model_on_the_toy_vendor(tmp_path):
    model = networks.saved(networks.with_cpu_middle, tmp_path)
    samples = model.with_suffix(".npz")
    (small := tmp_path / "small.toml").write_text(
        toy_cli("targets", "abacus-64", "--toml").stdout.replace("s = 64", "s = 8")
    )
    reasons = {node["op"]: node["reason"] for node in toy_json("check", model, "--target", small)["nodes"]}
    assert reasons["MatMul"].endswith("Here it has 16, and there are 8.")
    assert reasons["Asinh"].startswith("An abacus has no such operator.")

    built = toy_json("build", model, "--target", "abacus-64", "--calibration", samples, "-o", tmp_path / "bundle")
    assert built["graphs"][0]["stages"] == ["npu", "cpu", "npu"]
    verified = toy_json("verify", tmp_path / "bundle", "--on", "emulator")
    assert 20 < verified["outputs"][0]["sqnr_db"] < 60
    assert {layer["op"] for layer in verified["layers"]} >= {"MatMul"}
    toy_json("export", tmp_path / "bundle", "-o", tmp_path / "app", "--for", "device")
    for folder, place in (("bundle", "cpu"), ("app", "emulator")):
        toy_json("run", tmp_path / folder, "--input", samples, "-o", tmp_path / f"{place}.npz", "--on", place)
    np.testing.assert_equal(dict(np.load(tmp_path / "emulator.npz")), dict(np.load(tmp_path / "cpu.npz")))


def test_the_toy_vendor_says_that_it_runs_no_language_model(model, tmp_path):
    assert (
        "abacus-64 runs no language model"
        in toy_cli("build", model, "--target", "abacus-64", "-o", tmp_path / "b").stderr
    )


def test_no_source_file_knows_of_the_toys():
    for path in Path(inlay.__file__).parent.rglob("*.py"):
        assert not re.search(
            r"abacus|speller|\.spelling|\"spelling\"", path.read_text(encoding="utf-8"), re.IGNORECASE
        ), path
