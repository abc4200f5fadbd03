"""The user's labels in each form, and the scores against them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay import InputError
from inlay.tasklib.labelled.metrics import METRICS
from inlay.tasklib.labelled.reading import read_truth
from inlay.tasklib.labelled.truth import PhotoNames, match_labels
from inlay.tasklib.prediction.masks import encoded
from tests.support import yolo_models

SIZE = (100, 50)
LABELS = ("background", "tabby, tabby cat", "Great Dane")


def head(metric, gives_keypoints=False):
    return SimpleNamespace(labelled_metric=metric, label_names=LABELS, gives_keypoints=gives_keypoints)


def saved_photos(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", SIZE).save(folder / name)
    return {name: folder / name for name in names}


def score(metric, truth, answers):
    scorer = METRICS[metric](truth, LABELS)
    for photo, answer in answers.items():
        scorer.add(photo, SIZE, answer)
    return scorer.value()


def test_a_name_is_a_label_or_one_of_its_names_or_its_index():
    assert match_labels(["great_dane", "Tabby cat", "owl"], LABELS) == {
        "great_dane": ["Great Dane"],
        "Tabby cat": ["tabby, tabby cat"],
    }
    assert match_labels(["cafe\u0301"], ["Caf\u00e9"]) == {"cafe\u0301": ["Caf\u00e9"]}
    assert match_labels(["2", "7"], LABELS) == {"2": ["Great Dane"]}
    assert match_labels(["1", "2"], ["2", "1"]) == {"1": ["1"], "2": ["2"]}


def test_a_photo_is_found_by_its_path_or_by_a_name_that_only_it_has():
    names = PhotoNames(["cats/1.jpg", "dogs/1.jpg", "dogs/2.jpg"])
    found = [names.find(given) for given in ("C:\\data\\dogs\\1.jpg", "./cats/1", "2", "1.jpg", "3.jpg")]
    assert found == ["dogs/1.jpg", "cats/1.jpg", "dogs/2.jpg", None, None]


@pytest.mark.parametrize(
    "content",
    [
        b"a.png,tabby\nb.png,Great Dane\n",
        b'\xef\xbb\xbffile,label\r\na.png,"tabby, tabby cat"\r\n\r\nb.png, great_dane\r\n',
        b"sep=;\nnumber;class;image\n0;1;photos/a.png\n1;2;photos/b.png\n",
        "a\ttabby, tabby cat\nb\tGreat Dane\n".encode("utf-16"),
        b"Labels\nChecked, in March\n\nid;file;Class name\n2;a.png;tabby\n1;b.png;Great Dane\n",
        b"Labels,,\nid,file,class_id\n(row),(path),(index)\n2,a.png,1.0\n1,b.png,2.0\n",
        b"id,file,split,breed\n2,a.png,test,tabby\n1,b.png,test,Great Dane\n",
        b"1,a.png,,\n2,b.png,,\n",
    ],
)
def test_a_csv_as_people_save_it(content, tmp_path):
    (tmp_path / "labels.csv").write_bytes(content)
    truth = read_truth(tmp_path / "labels.csv", saved_photos(tmp_path, "a.png", "b.png", "c.png"), head("top-1"))
    assert truth.labels == {"a.png": ["tabby, tabby cat"], "b.png": ["Great Dane"]}
    assert truth.notes == ['Left out of the top-1, as they have no labels: "c.png".']
    assert score("top-1", truth, {key: {"label": "Great Dane"} for key in truth.labels}) == 0.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.png,owl", 'labels that the model lacks: "owl"'),
        ("z.png,tabby", "labels for none of the photos"),
        ("id,file,breed\n2,a.png,1", "has 3 columns, and does not say which has the labels"),
        ("a.png", "line 1 of .* has no label"),
        ("a.png,tabby\na.png,Great Dane", "line 2 of .* a second label"),
    ],
)
def test_a_csv_that_cannot_be_right_is_refused(content, cause, tmp_path):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_truth(tmp_path / "labels.csv", saved_photos(tmp_path, "a.png"), head("top-1"))


def test_folders_that_are_not_named_as_labels_count_in_their_order(tmp_path):
    truth = read_truth(tmp_path, saved_photos(tmp_path, "n03/a.png", "n01/a.png", "n02/a.png"), head("top-1"))
    assert truth.labels["n03/a.png"] == ["Great Dane"]
    assert "sorted order" in truth.notes[0]


def write_coco(path, **more):
    """The photo has been halved since it was labelled."""
    images = [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}, {"id": 8, "file_name": "b.png"}]
    categories = [{"id": 17, "name": "tabby"}, {"id": 90, "name": "owl"}]
    cat = {
        "image_id": 7,
        "category_id": 17,
        "bbox": [20, 20, 80, 40],
        "segmentation": [[20, 20, 100, 20, 100, 60, 20, 60]],
    }
    path.write_text(
        json.dumps({"images": images, "categories": categories, "annotations": [cat | more, cat | {"category_id": 90}]})
    )
    return path


def write_yolo(folder, line, classes=None):
    folder.mkdir()
    (folder / "a.txt").write_text(line)
    if classes:
        (folder / "classes.txt").write_text(classes)
    return folder


POLYGON = "1 0.1 0.2 0.5 0.2 0.5 0.6 0.1 0.6"
FORMS = {
    "COCO": lambda folder: write_coco(folder / "labels.json"),
    "polygon": lambda folder: write_yolo(folder / "labels", POLYGON),
    "box": lambda folder: write_yolo(folder / "labels", "1 0.3 0.4 0.4 0.4\r\n\r\n"),
    "own classes": lambda folder: write_yolo(folder / "labels", "0 0.3 0.4 0.4 0.4\n1 0.5 0.5 1 1", "tabby\nowl"),
    "pose": lambda folder: write_yolo(folder / "labels", "1 0.3 0.4 0.4 0.4 0.9 0.9 2 0.1 0.1 2"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_map_is_cocos(form, tmp_path):
    truth = read_truth(FORMS[form](tmp_path), saved_photos(tmp_path, "a.png", "b.png"), head("mAP", form == "pose"))

    def found(box, score=0.9):
        return {"boxes": [{"label": LABELS[1], "score": score, "box": box}]}

    nothing = {"boxes": []}
    assert score("mAP", truth, {"a.png": found([10, 10, 50, 30]), "b.png": nothing}) == pytest.approx(1)
    # An IoU of 0.72 passes five of the ten thresholds, and a surer box on nothing halves the precision.
    assert score("mAP", truth, {"a.png": found([10, 10, 38.8, 30]), "b.png": nothing}) == pytest.approx(0.5)
    assert score("mAP", truth, {"a.png": found([10, 10, 50, 30]), "b.png": found([0, 0, 9, 9], 1)}) == pytest.approx(
        0.5
    )
    assert score("mAP", truth, {"a.png": nothing, "b.png": nothing}) == 0


@pytest.mark.parametrize("form", ["COCO", "polygon"])
def test_the_miou_of_outlines(form, tmp_path):
    truth = read_truth(FORMS[form](tmp_path), saved_photos(tmp_path, "a.png"), head("mIoU"))
    cat = np.zeros(SIZE[::-1], bool)
    cat[10:30, 10:30] = True
    segments = [{"label": LABELS[1], "mask": encoded(cat)}, {"label": LABELS[0], "mask": encoded(~cat)}]
    assert score("mIoU", truth, {"a.png": {"segments": segments}}) == pytest.approx((400 / 800 + 4200 / 4600) / 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 0.3 0.4 0.4 0.4", "more than numbers"),
        ("1 30 20 40 20", "not a class and a shape"),
        ("3 0 0 1 1", "class 3"),
    ],
)
def test_a_line_that_is_not_yolos_is_named(line, cause, tmp_path):
    with pytest.raises(InputError, match=rf"line 1 of .*a\.txt.*{cause}"):
        read_truth(write_yolo(tmp_path / "labels", line), saved_photos(tmp_path, "a.png"), head("mAP"))


def test_a_file_that_is_not_cocos_is_named(tmp_path):
    with pytest.raises(InputError, match="bbox"):
        read_truth(write_coco(tmp_path / "labels.json", bbox=[1]), saved_photos(tmp_path, "a.png"), head("mAP"))


@pytest.mark.compiler
def test_a_folder_for_each_class_is_both_the_photos_and_their_labels(tmp_path):
    for folder, colour in [("red", "red"), ("red", "green"), ("green", "green")]:
        (tmp_path / "photos" / folder).mkdir(parents=True, exist_ok=True)
        yolo_models.photo({colour: (80, 32, 112, 64)}).save(tmp_path / "photos" / folder / f"{colour}.png")
    built = inlay.build(yolo_models.classifier(tmp_path / "m.onnx"), target="x-elite", output=tmp_path / "bundle")
    result = inlay.verify(built.output, labels=tmp_path / "photos", on="cpu")
    assert (result.verdict, result.labelled.value, result.labelled.float_value) == ("good", 0.666667, 0.666667)
