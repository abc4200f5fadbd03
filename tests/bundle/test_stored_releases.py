"""What users stored with a release opens in every later one, and programs written against a release keep working."""

import json
import re
import shutil

import numpy as np
import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import FORMAT
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from tests.support import stored_tasks
from tests.support.commands import cli_json
from tests.support.folders import snapshot
from tests.support.stored_bundles import LANGUAGE_MODELS, NETWORKS, STORED, results
from tests.support.vendors import needs_emulator, needs_micro

NEEDS = {"onnx-for-device": needs_emulator, "ethos-u": needs_micro, "neutron": needs_micro}


def named(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS.get(name, ())) for name in names])


@pytest.fixture(params=sorted(path.name for path in STORED.glob("format-*")))
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def assert_computes_as_it_did(stored, name):
    with np.load(stored / "expected.npz") as expected:
        for key, array in results(stored, name).items():
            tolerance = 0 if name in LANGUAGE_MODELS else 0.01 * np.abs(expected[key]).max()
            np.testing.assert_allclose(array, expected[key], atol=tolerance, err_msg=key)


@pytest.mark.compiler
@named(*LANGUAGE_MODELS, *(name for name in NETWORKS if name != "ethos-u-for-device"))
def test_it_computes_what_it_did_and_running_changes_nothing(stored, name):
    before = snapshot(stored)
    assert_computes_as_it_did(stored, name)
    assert snapshot(stored) == before


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@named("llm-npu-8-bits", "llm-gpu", "llm-for-cpu", "onnx-staged", "onnx-two-shapes", "ethos-u", "neutron")
def test_it_is_verified_and_saved_whole_in_todays_format(stored, name):
    before = Bundle.open(stored / name).manifest.model_dump(mode="json")
    if name in LANGUAGE_MODELS:
        assert inlay.verify(stored / name, reference=stored / "sources/llm", tokens=40, on="cpu").kl < 0.2
    else:
        source = stored / "sources" / NETWORKS[name]
        result = inlay.verify(stored / name, reference=source, input=source.with_suffix(".npz"), min_sqnr=20)
        assert min(score.sqnr_db for score in result.outputs) > 20
        assert result.passed == (len(result.outputs) == len(Bundle.open(stored / name).manifest.components))
    after = json.loads((stored / name / "inlay.json").read_text())
    assert [entry["ran_on"] for entry in after["verified"]] == ["cpu"]
    assert after["format"] == FORMAT
    recorded = {"verified": None, "judgement": None}
    assert after | recorded == before | recorded


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("llm-npu-8-bits", "SM8650"),
        ("llm-npu-4-bits", "SM8650"),
        ("onnx-staged", "SM8650"),
        ("onnx-two-shapes", "SM8650"),
        pytest.param("ethos-u", "imx93", marks=needs_micro),
        pytest.param("neutron", "imx93", marks=needs_micro),
    ],
)
def test_it_moves_to_another_chip(stored, name, target):
    portable = snapshot(stored / name / "portable")
    result = compile_bundle(stored / name, target)
    assert (result.target, result.compiled) == (inlay.Target.load(target).name, True)
    assert result.placement.cpu_nodes == (name == "onnx-staged")
    assert snapshot(stored / name / "portable") == portable
    assert_computes_as_it_did(stored, name)


@pytest.mark.parametrize(
    ("name", "exported", "purpose"),
    [("llm-gpu", "llm-for-cpu", "cpu"), pytest.param("ethos-u", "ethos-u-for-device", "device", marks=needs_micro)],
)
def test_its_export_has_the_files_that_the_release_gave_it(stored, name, exported, purpose, tmp_path):
    export(stored / name, tmp_path / "again", purpose)
    rewritten = {"inlay.json": "", "recipe.toml": ""}
    if purpose == "device":  # The kit has grown, and firmware still finds every line that it was written against.
        rewritten |= {"classifier_model.h": "", "classifier_model_test.cc": ""}
        header, released = (
            (each / "classifier_model.h").read_text() for each in (tmp_path / "again", stored / exported)
        )
        assert set(released.splitlines()) <= set(header.splitlines())
    again = snapshot(tmp_path / "again")
    if purpose == "cpu":  # A language model's export has gained a program.
        del again["chat.py"]
    assert again | rewritten == snapshot(stored / exported) | rewritten
    without_folders = re.sub(r'"/[^"]*/', '"', (stored / exported / "recipe.toml").read_text())
    assert (tmp_path / "again/recipe.toml").read_text() == without_folders


def nearly(answer):
    if isinstance(answer, dict):
        return {key: nearly(each) for key, each in answer.items()}
    if isinstance(answer, list):
        return list(map(nearly, answer))
    return pytest.approx(answer, rel=0.02, abs=0.02) if isinstance(answer, float) else answer


@pytest.mark.parametrize(
    "record", sorted(STORED.glob("*/tasks/*.json")), ids=lambda path: str(path.relative_to(STORED))
)
def test_a_task_answers_as_it_did(record):
    expected = json.loads(record.read_text())
    answer = stored_tasks.answer(record.with_suffix(""))
    assert {key: answer[key] for key in expected} == nearly(expected)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
def test_its_estimates_are_still_given(stored):
    assert list(cli_json("bench", stored / "llm-npu-8-bits")["shorter_contexts"]) == ["32"]
    assert cli_json("bench", stored / "ethos-u-for-device")["estimate"]["cycles"] > 100


@pytest.mark.slow
def test_its_recipe_builds_it_again(stored):
    source = stored / "sources/staged.onnx"
    recipe = stored / "onnx-staged/recipe.toml"
    inlay.build(source, recipe=recipe, calibration=source.with_suffix(".npz"), output=stored / "onnx-staged")
    assert_computes_as_it_did(stored, "onnx-staged")
