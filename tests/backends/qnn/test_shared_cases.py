"""Fragments of real models that give people trouble on an NPU. They are outside data, and are skipped without it."""

import json
import re
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import inlay
from inlay.graph.closeness import sqnr_db
from tests.support.commands import cli_json
from tests.support.networks import all_samples, build, worst_sqnr
from tests.support.places import CASES_FOLDER
from tests.support.vendors import needs_emulator, needs_micro

CASES = json.loads((CASES_FOLDER / "cases.json").read_text()) if CASES_FOLDER.is_dir() else {}
MORE = json.loads((CASES_FOLDER / "more/cases.json").read_text()) if CASES_FOLDER.is_dir() else {}
FOR_HEXAGON = [
    (name, each) for name, case in MORE.items() if "target" not in case for each in ("w8a16", case.get("also")) if each
]
THIRD = json.loads((CASES_FOLDER / "third/cases.json").read_text()) if CASES_FOLDER.is_dir() else {}
THIRD_FOR_HEXAGON = [
    (name, precision)
    for name, case in THIRD.items()
    for precision in ("auto" if "target" in case else "w8a16", case.get("also"))
    if precision and case.get("target", "qcs6490") == "qcs6490"
]
FIELD = CASES_FOLDER.parent / "data/field"
VERDICTS = CASES_FOLDER / "verdicts"
PUBLISHED = CASES_FOLDER.parent / "data/published"

pytestmark = [
    needs_emulator,
    pytest.mark.slow,
    pytest.mark.skipif(not CASES_FOLDER.is_dir(), reason="there is no folder of cases; INLAY_CASES names one"),
]


@pytest.mark.parametrize("name", CASES)
def test_a_case(name, tmp_path):
    built = build(CASES_FOLDER / f"{name}.onnx", output=tmp_path / "bundle", shape=CASES[name].get("shape"))
    assert worst_sqnr(built) >= 30
    assert built.placement.partitions == 1
    assert bool(built.placement.fallbacks) == (CASES[name]["expect"] == "explained")
    assert all(node.reason for node in built.placement.fallbacks)


def on_the_emulator(built, model):
    """Each output over the model's samples, beside ONNX Runtime's for the model itself."""
    original = ort.InferenceSession(model)
    names = [each.name for each in original.get_outputs()]
    samples = [{name: np.asarray(array) for name, array in each.items()} for each in all_samples(model)]
    with inlay.Session(built.output, on="emulator") as session:
        runs = [(session.run(each), original.run(names, each)) for each in samples]
    return {
        name: (np.stack([ours[name] for ours, _ in runs]), np.stack([theirs[index] for _, theirs in runs]))
        for index, name in enumerate(names)
    }


@pytest.mark.parametrize(("name", "precision"), FOR_HEXAGON)
def test_a_further_case(name, precision, tmp_path):
    case, model = MORE[name], CASES_FOLDER / f"more/{name}.onnx"
    options = {"calibration": None} if precision == "fp16" else {}
    built = build(model, output=tmp_path / "bundle", shape=case.get("shape"), precision=precision, **options)
    assert (built.placement.partitions, built.placement.fallbacks) == (1, ())
    assert built.verdict == ("unchecked" if precision == "fp16" else "good")
    pairs = on_the_emulator(built, model)
    for output, parts in case.get("parts", {}).items():
        for part in set(parts) - {"axis"}:
            pairs[part] = [each.take(range(*parts[part]), parts["axis"] + 1) for each in pairs[output]]
    assert {key: level for key, pair in pairs.items() if (level := sqnr_db(*pair)) < 30} == {}
    if "whole" in case:
        assert np.array_equal(*pairs[case["whole"]])


@pytest.mark.parametrize(
    ("model", "samples", "precision", "verdict"),
    [
        ("two_convs", "plain", "auto", "good"),
        ("two_convs", "one_loud", "auto", "good"),
        ("two_convs", "one_loud", "w8a8", "wrong"),
        ("two_convs", "zeros", "auto", "unchecked"),
        ("loudness", None, "auto", "unchecked"),
        ("loudness", "pcm", "fp16", "wrong"),
    ],
)
def test_the_verdict_of_a_build(model, samples, precision, verdict, tmp_path):
    data = samples and VERDICTS / f"{samples}.npz"
    built = build(VERDICTS / f"{model}.onnx", output=tmp_path / "bundle", calibration=data, precision=precision)
    assert built.verdict == verdict
    if (samples, verdict) == ("one_loud", "good"):
        assert inlay.verify(built.output, on="emulator").outputs[0].worst_sample_db > 25
    if not samples:
        assert not inlay.verify(built.output, input=VERDICTS / "pcm.npz", min_sqnr=40).passed


def test_runs_on_other_samples(tmp_path):
    built = build(VERDICTS / "two_convs.onnx", output=tmp_path / "bundle", calibration=VERDICTS / "plain.npz")
    loud, unnamed = (
        cli_json("run", built.output, "--input", VERDICTS / f"{name}.npz", "--output", tmp_path / "out.npz")
        for name in ("bytes", "unnamed")
    )
    assert re.match(r'Input "x" ranges from .* to 25\d, and was calibrated from', loud["warnings"][0])
    assert (unnamed["samples"], unnamed["warnings"]) == (8, [])


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_16k_op15"])
@pytest.mark.parametrize("with_samples", [True, False])
def test_silero(name, with_samples, tmp_path):
    model = PUBLISHED / f"{name}.onnx"
    options = {} if with_samples else {"calibration": None, "set": "sr=16000"}
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    built = build(model, output=tmp_path / "bundle", precision="auto", shape=shapes, **options)
    assert (built.graphs[0].stages, built.verdict) == (("npu",), "good" if with_samples else "unchecked")
    assert min(sqnr_db(*pair) for pair in on_the_emulator(built, model).values()) >= 35


@pytest.mark.parametrize(("name", "precision"), THIRD_FOR_HEXAGON)
def test_a_third_case(name, precision, tmp_path):
    case = THIRD[name]
    (model,) = (path for path in CASES_FOLDER.glob(f"third/{name}.*") if path.suffix != ".npz")
    options = {"calibration": None} if precision == "fp16" else {}
    built = build(
        model, output=tmp_path / "bundle", target=case.get("target", "x-elite"), precision=precision, **options
    )
    assert (built.placement.partitions, bool(built.placement.fallbacks)) == (1, case["expect"] == "explained")
    assert not any("compiler refused" in warning for warning in built.warnings)
    if model.suffix == ".onnx":
        assert min(sqnr_db(*pair) for pair in on_the_emulator(built, model).values()) >= 30
    else:
        assert worst_sqnr(built) >= 30


@needs_micro
def test_the_third_cases_that_are_folders():
    pytest.importorskip("transformers")
    folder = CASES_FOLDER / "third"
    done = subprocess.run([sys.executable, folder / "check_others.py", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@needs_micro
@pytest.mark.parametrize("target", ["qcs6490", "imx93"])
@pytest.mark.parametrize("name", ["face_landmark", "selfie_segmentation", "movenet_single_pose_lightning_ptq"])
def test_a_model_from_the_field(name, target, tmp_path):
    is_movenet = name.startswith("movenet")
    options = {} if is_movenet else {"images": {"resize": "stretch", "mean": 0, "std": 1}}
    photos = FIELD.parent / "photos/calibration"
    built = inlay.build(FIELD / f"{name}.tflite", target=target, calibration=photos, output=tmp_path / "b", **options)
    assert built.verdict == "good"
    if is_movenet:
        assert not {node.op for node in built.placement.fallbacks} & {"CONV_2D", "DEPTHWISE_CONV_2D", "LOGISTIC"}
    else:
        assert (built.placement.partitions, built.placement.fallbacks) == (1, ())


def test_models_of_sound_from_the_field(tmp_path):
    assert inlay.check(FIELD / "gtcrn_simple.onnx", target="qcs6490", require_npu=True).passed
    assert worst_sqnr(build(FIELD / "nmp.onnx", output=tmp_path / "bundle", target="qcs6490", precision="auto")) >= 30
