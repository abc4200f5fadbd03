"""Semantic segmentation: a mask for each label, in the photo's own pixels."""

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay.load.models.network import find_network
from inlay.load.models.stated_task import stated_task
from inlay.measures import Tally
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.prediction.masks import decoded
from inlay.tasks.semantic_segmentation.segments import Segments
from tests.support import published_models, tflite_files, yolo_models
from tests.support.vendors import needs_micro
from tests.support.yolo_models import SQUARES, photo

INDICES = Segments(output="y", labels=("sky", "cat", "dog"), gives_indices=True, has_channels_last=False)


def agreement(ours, expected):
    tally = Tally(INDICES)
    tally.add({}, {"y": np.array([ours])}, {"y": np.array([expected])})
    return INDICES.value(tally.outcomes())


def test_the_commonest_label_does_not_count():
    expected = np.zeros((10, 10), int)
    assert agreement(expected, expected) is None
    expected[0, :4] = 1
    assert agreement(expected, expected) == 1
    assert agreement(np.roll(expected, 1), expected) == 3 / 5
    assert agreement(expected * 0, expected) == agreement(expected * 2, expected) == 0


def test_what_a_crop_kept_from_the_model_has_no_label():
    item = Item("graph", {}, region=(20, 0, 60, 40), size=(80, 40))
    segments = INDICES.answer(item, INDICES.read({}, {"y": np.array([[[1, 2], [1, 1]]])}))["segments"]
    assert [(each["label"], each["share"]) for each in segments] == [("cat", 3 / 8), ("dog", 1 / 8)]
    assert decoded(segments[1]["mask"])[:20, 40:60].all()


def test_one_score_for_each_pixel_parts_two_labels():
    head = Segments(output="y", labels=("no", "yes"), gives_indices=False, has_channels_last=True, threshold=0.5)
    reading = head.read({}, {"y": np.float32([0.1, 0.1, 0.1, 0.9]).reshape(1, 1, 4, 1)})
    segments = head.answer(Item("graph", {}, region=(0, 0, 40, 10), size=(40, 10)), reading)["segments"]
    assert [(each["label"], each["share"]) for each in segments] == [("no", 0.75), ("yes", 0.25)]


@needs_micro
def test_a_tflite_file_that_ends_in_a_label_for_each_pixel_is_a_segmenter(tmp_path):
    model = tflite_files.saved(tflite_files.DRAFTS["largest"], tmp_path)
    assert stated_task(find_network(model)).task == "semantic-segmentation"


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("target", "gives_indices"), [pytest.param("imx93", True, marks=needs_micro), ("x-elite", False)]
)
def test_a_bundle_gives_the_masks_and_their_miou(target, gives_indices, photos, tmp_path):
    model = yolo_models.segmenter(tmp_path / "m.onnx", gives_indices=gives_indices)
    built = inlay.build(model, target=target, calibration=photos, output=tmp_path / "bundle")
    assert (built.task.name, built.verdict, built.placement.cpu_nodes) == ("semantic-segmentation", "good", 0)
    with inlay.Session(built.output, on="cpu") as session:
        masks = {each["label"]: decoded(each["mask"]) for each in session.predict(photo())["segments"]}
    left, top, right, bottom = SQUARES["red"]
    assert masks["red"].shape == (96, 192)
    assert masks["red"][top:bottom, left:right].sum() == masks["red"].sum() > 0.95 * 32 * 32

    (tmp_path / "masks").mkdir()
    for name, squares in yolo_models.photos(tmp_path / "again").items():
        indices = Image.new("L", (192, 96))
        indices.paste(1, squares["red"])
        indices.paste(255, squares["green"])
        indices.save(tmp_path / "masks" / name)
    labelled = inlay.verify(built.output, input=photos, labels=tmp_path / "masks", on="cpu").labelled
    assert (labelled.metric, labelled.value > 0.98, labelled.float_value > 0.98) == ("mIoU", True, True)


@pytest.mark.slow
def test_a_segformer_gives_its_librarys_masks(tmp_path):
    model, processor = published_models.vision_model("segformer", tmp_path / "model")
    built = published_models.build(
        tmp_path / "model", tmp_path / "bundle", calibration=published_models.photos(tmp_path / "photos")
    )
    assert (built.task.name, built.verdict) == ("semantic-segmentation", "good")
    assert "In float, the pixels and answers are those of" in built.verdict_reason

    picture = published_models.photo(99)
    outputs = model(**processor(picture, return_tensors="pt"))
    (theirs,) = processor.post_process_semantic_segmentation(outputs, [picture.size[::-1]])
    indices = {label: index for index, label in model.config.id2label.items()}
    with inlay.Session(built.output, on="cpu") as session:
        ours = sum(indices[each["label"]] * decoded(each["mask"]) for each in session.predict(picture)["segments"])
    assert len(theirs.unique()) > 1
    assert (ours == theirs.numpy()).mean() > 0.97
