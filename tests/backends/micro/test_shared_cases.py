"""People's TFLite files, and small ones of their kinds. They are outside data, and are skipped without it."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import inlay
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.graph.closeness import sqnr_db
from tests.support import published_tflite
from tests.support.commands import cli_json
from tests.support.networks import all_samples
from tests.support.places import SHARED
from tests.support.vendors import needs_micro, needs_tflm

FOLDER = Path(os.environ.get("INLAY_CASES", SHARED / "cases"))
FOR_MICRO = {
    f"{folder}/{name}": case
    for folder in ("more", "third")
    if FOLDER.is_dir()
    for name, case in json.loads((FOLDER / folder / "cases.json").read_text()).items()
    if case.get("target", "qcs6490") != "qcs6490"
}

pytestmark = [
    needs_micro,
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER.is_dir(), reason="there is no folder of cases; INLAY_CASES names one"),
]


def source_runs(model, *, clears_state):
    if model.suffix == ".onnx":
        session = ort.InferenceSession(model)
        names = [each.name for each in session.get_outputs()]
        yield from (dict(zip(names, session.run(names, each), strict=True)) for each in all_samples(model))
        return
    session = LiteRtSession(model.name, model.read_bytes())
    for sample in all_samples(model):
        yield session.run(sample)
        if clears_state:
            session.reset()


def in_any_order(outputs):
    """Detections come sorted by score, and rounding may swap two that nearly tie. So they are sorted by their boxes."""
    if not {"boxes", "classes", "scores"} <= set(outputs):
        return outputs
    order = np.lexsort((outputs["classes"], outputs["boxes"][..., 0]))
    return outputs | {
        "boxes": np.take_along_axis(outputs["boxes"], order[..., None], axis=-2),
        "classes": np.take_along_axis(outputs["classes"], order, axis=-1),
        "scores": np.take_along_axis(outputs["scores"], order, axis=-1),
    }


@pytest.mark.parametrize("name", FOR_MICRO)
def test_a_case(name, tmp_path):
    case, data = FOR_MICRO[name], FOLDER / f"{name}.npz"
    (model,) = set(FOLDER.glob(f"{name}.*")) - {data}
    built = inlay.build(model, target=case["target"], calibration=data, output=tmp_path / "bundle")
    assert (built.verdict, bool(built.placement.fallbacks)) == ("good", case["expect"] == "explained")
    assert all(node.reason for node in built.placement.fallbacks)
    cli_json("run", built.output, "--input", data, "-o", tmp_path / "out.npz")
    runs = list(source_runs(model, clears_state=case.get("state", "").startswith("cleared")))
    expected = in_any_order({key: np.stack([run[key] for run in runs]) for key in runs[0]})
    ours = in_any_order(dict(np.load(tmp_path / "out.npz")))
    assert set(ours) == set(expected)
    levels = {key: sqnr_db(ours[key], expected[key]) for key in expected}
    print(name, levels)
    assert min(levels.values()) >= case.get("min_sqnr_db", 30)


@needs_tflm
def test_published_files_do_no_worse_than_with_vela_alone(tmp_path):
    models = sorted((FOLDER.parent / "data/published").glob("*.tflite"))
    assert models
    for model in models:
        for target in published_tflite.TARGETS:
            assert published_tflite.compare(model, target, tmp_path), (model.name, target)
