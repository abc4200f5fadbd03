"""Ultralytics' exports are tasks by their file alone, and a recipe can say the same of any other."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay import InputError
from inlay.load.models.network import find_network
from inlay.load.models.stated_task import stated_task
from inlay.pipeline.export import export
from inlay.pipeline.recipes import gather
from inlay.tasklib.choice import match_task
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.prediction.masks import polygon
from inlay.tasks.object_detection.detections import Detections, outcome, suppress
from tests.support import tflite_files, yolo_models
from tests.support.commands import cli, cli_json
from tests.support.vendors import needs_micro
from tests.support.yolo_models import NAMES, SQUARES, detector, photo

TARGET = "snapdragon-x-elite"


def in_float(model, picture, recipe=None, **options):
    """The answer of the user's own graph, which needs no compiler."""
    recipe_file = None
    if recipe:
        (recipe_file := model.with_suffix(".toml")).write_text(recipe)
    match = match_task(gather(recipe_file, model=model, **options))
    program = match.task.tools().read(match.found, match.recipe)
    (component,) = program.components
    item = PhotoEncoder({"graph": component.inputs}, program.recipe.images).encode(picture)
    head = component.measure
    return head.answer(item, head.read(item.arrays, component.open_reference()(item.arrays)))


def by_label(answer, key="box"):
    assert len(answer["boxes"]) == 2
    return {box["label"]: box[key] for box in answer["boxes"]}


def assert_squares(answer, tolerance=1e-3):
    assert by_label(answer) == {label: pytest.approx(box, abs=tolerance) for label, box in SQUARES.items()}


@pytest.mark.parametrize("in_fractions", [False, True])
@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end-to-end"])
def test_each_layout_gives_its_boxes_in_the_photos_pixels(layout, in_fractions, tmp_path):
    answer = in_float(detector(tmp_path / "m.onnx", layout, in_fractions=in_fractions), photo())
    assert_squares(answer)
    assert answer["boxes"][0]["score"] == pytest.approx(0.98 * (0.9 if layout == "yolov5" else 1), abs=0.01)


@pytest.mark.parametrize(("layout", "in_fractions"), [("yolov8", False), ("yolov8", True), ("end-to-end", False)])
def test_a_pose_has_its_keypoints(layout, in_fractions, tmp_path):
    answer = in_float(detector(tmp_path / "m.onnx", layout, kind="pose", in_fractions=in_fractions), photo())
    np.testing.assert_allclose(by_label(answer, "keypoints")["red"], [[48, 32, 1], [32, 16, 0.25]], atol=1e-3)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end-to-end"])
def test_a_mask_is_a_polygon_inside_its_box(layout, tmp_path):
    """The red square lacks a strip on its right, and spills out of its cell on its left."""
    picture = photo({"red": (24, 16, 56, 48), "green": SQUARES["green"]})
    corners = np.array(
        by_label(in_float(detector(tmp_path / "m.onnx", layout, kind="segment"), picture), "mask")["red"]
    )
    assert [*corners.min(axis=0), *corners.max(axis=0)] == [32, 16, 56, 48]


def test_a_polygon_joins_a_masks_pieces_and_covers_no_more():
    mask = np.zeros((20, 30), bool)
    mask[2:8, 3:9] = mask[12:18, 20:28] = True
    x, y = polygon(mask).T
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert area == mask.sum() - 8 * 0.125  # Each corner is cut.


def test_suppression_keeps_the_best_of_each_label():
    corners = np.array([[0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 10], [6, 0, 16, 10]], float)
    scores, labels = np.array([0.8, 0.9, 0.7, 0.6]), np.array([0, 0, 1, 0])
    assert suppress(corners, scores, labels, 0.7, 10).tolist() == [1, 2, 3]
    assert suppress(corners, scores, labels, 0.3, 10).tolist() == [1, 2]
    assert suppress(corners, scores, labels, 0.7, 1).tolist() == [1]


def test_a_box_agrees_only_if_its_keypoints_do():
    def pose(shift, score):
        points = np.array([[[0.5, 0.5, 1], [0.4 + shift, 0.4, score]]])
        return Detections(np.zeros(1, int), np.ones(1), np.array([[0.3, 0.3, 0.7, 0.7]]), points)

    assert outcome(pose(0.01, 1), pose(0, 1)).agreed == 1
    assert outcome(pose(0.2, 1), pose(0, 1)).agreed == 0
    assert outcome(pose(0.2, 0), pose(0, 0)).agreed == 1


def test_open_sizes_take_those_of_the_metadata(tmp_path):
    assert_squares(in_float(detector(tmp_path / "m.onnx", dynamic=True), photo()))


def test_a_classifier_gives_its_own_probabilities(tmp_path):
    answer = in_float(yolo_models.classifier(tmp_path / "m.onnx"), photo({"green": (80, 32, 112, 64)}))
    assert (answer["label"], answer["score"]) == ("green", pytest.approx(1, abs=1e-3))


def test_a_recipe_describes_a_file_with_no_metadata(tmp_path):
    model = detector(tmp_path / "m.onnx", "yolov5", in_fractions=True, metadata={})
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfred\r\ngreen\r\n\r\n")
    recipe = 'task = "object-detection"\nlabels = "names.txt"\n[detector]\nlayout = "yolov5"\n'
    assert_squares(in_float(model, photo(), recipe))
    assert in_float(model, photo(), recipe + "score = 0.95") == {"boxes": []}
    with pytest.raises(InputError, match='may have the layout "yolov5" or "end-to-end"'):
        in_float(model, photo(), task="object-detection")
    with pytest.raises(InputError, match="3 labels a box would have 8 numbers"):
        in_float(model, photo(), recipe.replace('"names.txt"', '["a", "b", "c"]'))


@pytest.mark.parametrize(
    ("metadata", "options"),
    [
        ({"task": "obb"}, {}),
        ({"head": "RTDETRDecoder"}, {}),
        ({}, {"shape": "x0=2,3,32,48"}),
        ({}, {"task": "tensors"}),
    ],
)
def test_what_is_not_decoded_stays_plain_tensors(metadata, options, tmp_path):
    model = detector(tmp_path / "m.onnx", metadata={"stride": 32, "names": NAMES, "task": "detect"} | metadata)
    assert match_task(gather(None, model=model, **options)).task.name == "tensors"


@pytest.mark.parametrize("names", ["__import__('os').mkdir({path!r})", "[" * 100_000, "{{0: ['a']}}"], ids=list("abc"))
def test_metadata_is_never_run(names, tmp_path):
    model = detector(tmp_path / "m.onnx", metadata={"stride": 32, "names": names.format(path=str(tmp_path / "ran"))})
    with pytest.raises(InputError, match=r"metadata of m\.onnx"):
        stated_task(find_network(model))
    assert not (tmp_path / "ran").exists()


@needs_micro
@pytest.mark.parametrize(("name", "spell"), [("temp_meta.txt", repr), ("metadata.json", json.dumps)])
def test_a_tflite_file_has_its_metadata_in_a_zip_at_its_end(name, spell, tmp_path):
    def head(d):
        return d.op("LOGISTIC", d.op("RESHAPE", d.conv(d.input(1, 4, 4, 3), 6), [1, 6, 16]))

    model = tflite_files.saved(head, tmp_path)
    assert stated_task(find_network(model)).task is None
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr(name, spell({"stride": 32, "task": "detect", "names": NAMES, "imgsz": [4, 4]}))
    stated = stated_task(find_network(model))
    assert (stated.task, stated.labels, stated.images.fill) == ("object-detection", NAMES, 114)
    assert {box["label"] for box in in_float(model, photo())["boxes"]} == {"red", "green"}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, photos, compiler):
    folder = tmp_path_factory.mktemp("yolo")
    model = detector(folder / "yolo.onnx", kind="segment", in_fractions=True)
    report = cli_json("build", model, "--target", TARGET, "--calibration", photos, "-o", folder / "bundle")
    assert (report["task"]["name"], report["verdict"], report["warnings"]) == ("object-detection", "good", [])
    assert [each["chosen"] for each in report["candidates"]].count(True) == 1
    return folder / "bundle"


def test_run_draws_each_photo_and_never_over_another_file(bundle, photos, tmp_path):
    results = cli_json("run", bundle, "--input", photos, "--draw", tmp_path / "drawn")["results"]
    assert len(results) == len(list((tmp_path / "drawn").iterdir())) == 8
    changed = np.abs(np.subtract(Image.open(tmp_path / "drawn/1.png.jpg"), Image.open(photos / "1.png"), dtype=int))
    assert changed[20:44, 36:60].mean() > 8 > changed[80:, :64].mean()

    assert cli("run", bundle, "--input", photos / "1.png", "--draw", tmp_path / "drawn").returncode == 0
    photo().save(tmp_path / "drawn/2.png.jpg")
    assert "Inlay did not draw it" in cli("run", bundle, "--input", photos, "--draw", tmp_path / "drawn").stderr
    assert "among the photos" in cli("run", bundle, "--input", photos, "--draw", photos / "drawn").stderr


def test_verify_gives_the_map_and_its_page_shows_both_answers(bundle, photos, tmp_path):
    (tmp_path / "labels").mkdir()
    for name, squares in yolo_models.photos(tmp_path / "again").items():
        left, top, right, bottom = squares["red"]
        line = f"0 {(left + right) / 384} {(top + bottom) / 192} {32 / 192} {32 / 96}"
        (tmp_path / "labels" / name).with_suffix(".txt").write_text(f"{line}\n1 0.1 0.9 0.1 0.1\n")
    page = tmp_path / "page.html"
    report = cli_json("verify", bundle, "--input", photos, "--labels", tmp_path / "labels", "--html", page)
    assert report["labelled"] == {"metric": "mAP", "value": 0.5, "float_value": 0.5, "photos": 8}
    assert page.read_text().count("data:image/jpeg") == 16
    assert "mAP 50.0%" in page.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "layout", "kind"),
    [
        ("qcs6490", "yolov8", "pose"),
        (TARGET, "end-to-end", "segment"),
        pytest.param("imx93", "yolov5", "detect", marks=needs_micro),
    ],
)
def test_a_bundle_gives_the_boxes_and_its_recipe_builds_it_again(target, layout, kind, photos, tmp_path):
    model = detector(tmp_path / "m.onnx", layout, kind=kind)
    built = inlay.build(model, target=target, calibration=photos, output=tmp_path / "bundle")
    assert built.verdict == "good", built.verdict_reason
    again = inlay.build(recipe=tmp_path / "bundle/recipe.toml", output=tmp_path / "again")
    with inlay.Session(again.output, on="cpu") as session:
        assert_squares(session.predict(photo()), tolerance=1.5)
    export(again.output, tmp_path / "export", "device")


@pytest.mark.slow
def test_with_no_data_a_detector_is_unchecked_and_not_doubted(tmp_path):
    built = inlay.build(detector(tmp_path / "m.onnx"), target=TARGET, output=tmp_path / "bundle")
    assert (built.verdict, built.precision) == ("unchecked", "fp16")
