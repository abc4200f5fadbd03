"""A file that ends in TFLite_Detection_PostProcess is a detector, on any chip."""

import zipfile

import numpy as np
import pytest

import inlay
from inlay.errors import InputError
from inlay.graph.cpu import CpuModel
from inlay.load.models.network import NetworkFile
from inlay.pipeline.export import export
from inlay.tasks.object_detection.ssd import Ssd
from inlay.tflite.objects import Tensor
from inlay.tflite.read import read_tflite
from tests.support.lazy import LazyModule
from tests.support.tflite_files import saved
from tests.support.untouched_files import custom, floats
from tests.support.vendors import needs_micro
from tests.support.yolo_models import photo

pytestmark = needs_micro
flexbuffers = LazyModule("flatbuffers.flexbuffers")


def ssd(*, is_regular=False, least_score=0.4):
    def make(d):
        x = d.input(1, 6, 6, 3, low=0)
        boxes = d.op("RESHAPE", d.conv(x, 4), [1, 36, 4])
        scores = d.op("LOGISTIC", d.op("RESHAPE", d.conv(x, 4), [1, 36, 4]))
        centres = (np.indices((6, 6)).reshape(2, -1).T + 0.5) / 6
        anchors = Tensor.constant("anchors", np.hstack([centres, np.full((36, 2), 0.4)]).astype(np.float32))
        options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 5}
        options |= {"nms_score_threshold": least_score, "nms_iou_threshold": 0.3, "use_regular_nms": is_regular}
        options |= {"x_scale": 10.0, "y_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
        outputs = [floats(name) for name in ("boxes", "classes", "scores", "count")]
        custom(d, "TFLite_Detection_PostProcess", [boxes, scores, anchors], outputs, flexbuffers.Dumps(options))
        d.file.outputs = outputs[::-1]  # TensorFlow 2's exporter lists them in another order.

    return make


@pytest.mark.parametrize("least_score", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("is_regular", [False, True])
def test_the_operator_in_onnx_gives_litert_s_boxes(is_regular, least_score, tmp_path):
    from inlay.tasklib.networks.tflite_reference import TfliteReference

    path = saved(ssd(is_regular=is_regular, least_score=least_score), tmp_path)
    model = read_tflite(path)
    assert "NonMaxSuppression" in {node.op_type for node in model.graph}
    litert = TfliteReference(model, NetworkFile(path.name, path), is_whole=True, needs_a_trial=False).open()
    ours = CpuModel(model.clone())
    for sample in np.load(path.with_suffix(".npz"))["in0"]:
        found, expected = ours.run({"in0": sample}), litert({"in0": sample})
        count = int(expected["count"][0])
        assert (found["count"][0], bool(count)) == (count, least_score < 1)
        for name in ("boxes", "classes", "scores"):
            np.testing.assert_allclose(found[name][0, :count], expected[name][0, :count], atol=1e-5)


def test_boxes_that_change_places_are_no_noise():
    head = Ssd(labels=("a", "b"), boxes="boxes", classes="classes", scores="scores", count="count")
    boxes = np.float32([[[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [9, 9, 9, 9]]])
    expected = {"boxes": boxes, "classes": np.float32([[0, 1, 7]]), "scores": np.float32([[0.9, 0.9, 5]])}
    expected["count"] = np.float32([2])
    swapped = expected | {name: expected[name][:, [1, 0, 2]] for name in ("boxes", "classes")}
    steady = head.without_noise(swapped, expected)
    assert all(np.array_equal(steady[name], expected[name]) for name in expected)
    assert head.compare([head.read({}, swapped)], [head.read({}, expected)])[0].agreed == 2
    moved = swapped | {"boxes": swapped["boxes"] + 0.1}
    assert not np.array_equal(head.without_noise(moved, expected)["boxes"], boxes)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["ethos-u55-128", "qcs6490", "snapdragon-x-elite"])
def test_it_is_a_detector_by_its_file_and_is_judged_by_its_boxes(target, photos, tmp_path):
    model = saved(ssd(), tmp_path)
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("labelmap.txt", "???\ncat\ndog\nbird\n")
    (tmp_path / "recipe.toml").write_text('[images]\nresize = "stretch"\nmean = 0\nstd = 1')
    built = inlay.build(
        model, target=target, calibration=photos, recipe=tmp_path / "recipe.toml", output=tmp_path / "b"
    )
    assert (built.task.name, built.task.metric, built.verdict) == ("object-detection", "box agreement", "good")
    assert [each.op for each in built.placement.fallbacks] == ["TFLite_Detection_PostProcess"]
    foreseen = inlay.check(model, target=target).after_build.fallbacks
    assert [each.op for each in foreseen] == ["TFLite_Detection_PostProcess"]
    with inlay.Session(built.output, on="cpu") as session:
        boxes = session.predict(photo())["boxes"]
    assert boxes
    assert {box["label"] for box in boxes} <= {"cat", "dog", "bird"}


@pytest.mark.compiler
def test_arrays_need_no_guess_so_the_verdict_stands_and_photos_are_refused(tmp_path):
    model = saved(ssd(), tmp_path)
    built = inlay.build(model, target="ethos-u55-128", calibration=tmp_path / "model.npz", output=tmp_path / "b")
    assert (built.task.name, built.verdict) == ("object-detection", "good")
    assert not any("guess" in warning for warning in built.warnings)
    assert inlay.verify(built.output, input=tmp_path / "model.npz").verdict == "good"
    export(built.output, tmp_path / "kit", "device")
    assert "which is a guess" in (tmp_path / "kit/model_model.h").read_text()
    with inlay.Session(built.output) as session, pytest.raises(InputError, match="nothing says how a photo"):
        session.predict(photo())
