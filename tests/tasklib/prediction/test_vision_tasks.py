"""Vision models by their folder, held to their own libraries from the photo to the result."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import inlay
from inlay import InputError
from inlay.graph.closeness import sqnr_db
from tests.support import published_models as models
from tests.support.commands import cli, cli_json
from tests.support.published_models import TARGET, build, photo


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    return models.photos(tmp_path_factory.mktemp("photos") / "calibration", 16)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return models.photos(tmp_path_factory.mktemp("photos") / "unseen", 11, first_seed=100)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, calibration):
    folder = tmp_path_factory.mktemp("vit")
    model, processor = models.vision_model("vit", folder / "model")
    report = cli_json("build", folder / "model", "--target", TARGET, "--calibration", calibration, "-o", folder / "b")
    return report, model, processor


def in_pytorch(model, processor, picture):
    torch, _ = models.libraries()
    with torch.no_grad():
        return model(pixel_values=processor(picture, return_tensors="pt")["pixel_values"])


def photos_with_clear_queries(model, processor, folder, count=8):
    """RT-DETR takes the positions that score best as its queries, in that order. A random model scores some so nearly
    alike that any rounding swaps them, so these are the photos on which the scores lie furthest apart."""
    pictures = [photo(seed) for seed in range(256)]
    scores = in_pytorch(model, processor, pictures).enc_outputs_class.amax(-1)
    best = scores.topk(model.config.num_queries + 1).values
    least_gaps = (best[:, :-1] - best[:, 1:]).amin(-1)
    folder.mkdir()
    for index in least_gaps.topk(count).indices.tolist():
        pictures[index].save(folder / f"{index}.png")
    return folder


@pytest.mark.compiler
def test_a_classifier_is_built_by_its_folder_and_judged_by_its_labels(classifier):
    report, *_ = classifier
    assert (report["verdict"], report["placement"]["cpu_nodes"]) == ("good", 0)
    assert report["task"] == {"name": "image-classification", "metric": "label agreement", "value": 1}
    assert report["warnings"] == []


@pytest.mark.slow
def test_run_gives_the_librarys_labels_in_the_order_of_the_files(classifier, unseen):
    report, model, processor = classifier
    results = cli_json("run", report["output"], "--input", unseen)["results"]
    assert [each["input"] for each in results] == [f"{number}.png" for number in range(11)]
    for each in results:
        expected = in_pytorch(model, processor, Image.open(unseen / each["input"])).logits[0].softmax(-1)
        assert each["label"] == model.config.id2label[int(expected.argmax())]
        assert each["score"] == pytest.approx(float(expected.max()), abs=0.05)
    assert len({each["label"] for each in results}) > 1
    assert results[0]["label"] in cli("run", report["output"], "--input", unseen / "0.png").stdout


@pytest.mark.compiler
def test_predict_takes_a_photo_in_any_form(classifier, unseen):
    file = unseen / "3.png"
    turned = io.BytesIO()
    tags = Image.Exif()
    tags[274] = 6  # The camera was on its side.
    Image.open(file).transpose(Image.Transpose.ROTATE_90).save(turned, "PNG", exif=tags)
    forms = (
        str(file),
        file.read_bytes(),
        Image.open(file).convert("RGBA"),
        np.array(Image.open(file)),
        turned.getvalue(),
    )
    with inlay.Session(classifier[0]["output"]) as session:
        assert [session.predict(form) for form in forms] == [session.predict(file)] * len(forms)
        for item, words in (
            (7, "is not a photo"),
            (np.zeros((4, 4, 3)), "is not a photo"),
            (b"text", "cannot be read"),
        ):
            with pytest.raises(InputError, match=words):
                session.predict(item)
        with pytest.raises(InputError, match="image classifier, which takes photos"):
            session.generate("Hello")


@pytest.mark.slow
def test_a_tasks_bundle_still_runs_and_verifies_on_arrays(classifier, tmp_path):
    bundle = classifier[0]["output"]
    np.savez(tmp_path / "in.npz", pixel_values=np.random.default_rng(0).uniform(-1, 1, (3, 1, 3, 32, 32)).astype("f"))
    cli_json("run", bundle, "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["logits"].shape == (3, 1, 4)
    assert inlay.verify(bundle, input=tmp_path / "in.npz").samples == 3


@pytest.mark.compiler
def test_verify_gives_the_measure_and_its_page_shows_the_photos(classifier, unseen, tmp_path):
    report = cli_json("verify", classifier[0]["output"], "--input", unseen, "--html", tmp_path / "page.html")
    assert (report["verdict"], report["task"]["value"], report["samples"]) == ("good", 1, 11)
    assert set(report["differences"][0]) == {"input", "ours", "expected", "agreement"}
    assert (tmp_path / "page.html").read_text().count('<img src="data:image/jpeg;base64,') == 16


@pytest.mark.slow
def test_another_models_labels_are_wrong(classifier, unseen, tmp_path):
    report, model, processor = classifier
    other = type(model).from_pretrained(report["model"])
    other.classifier.weight.data = other.classifier.weight.data.roll(1, 0)
    other.save_pretrained(tmp_path / "other")
    processor.save_pretrained(tmp_path / "other")
    result = inlay.verify(shutil.copytree(report["output"], tmp_path / "b"), input=unseen, reference=tmp_path / "other")
    assert (result.verdict, result.task.value) == ("wrong", 0)


@pytest.mark.slow
def test_its_recipe_builds_it_again_from_the_cached_export(classifier, tmp_path):
    report = classifier[0]
    again = inlay.build(recipe=f"{report['output']}/recipe.toml", output=tmp_path / "again")
    assert "export from PyTorch" in report["seconds"]
    assert "export from PyTorch" not in again.seconds
    assert (again.task.name, again.bytes.binaries) == ("image-classification", report["bytes"]["binaries"])


@pytest.mark.slow
def test_with_no_photos_it_is_fp16_and_unchecked(classifier, tmp_path):
    result = build(classifier[0]["model"], tmp_path / "bundle")
    assert (result.precision, result.verdict, result.task.value) == ("fp16", "unchecked", None)


@pytest.mark.slow
def test_check_and_bench_use_the_models_own_layer_names(classifier, tmp_path):
    report = classifier[0]
    checked = inlay.check(report["model"], target=TARGET, require_npu=True)
    assert checked.passed
    assert "classifier/Gemm" in {node.name for node in checked.nodes}
    costs = cli_json("bench", report["output"], "--layers", "--html", tmp_path / "page.html")
    named = [layer for layer in costs["layers"] if layer["name"] in {node.name for node in checked.nodes}]
    assert sum(layer["cycles"] for layer in costs["layers"]) == pytest.approx(costs["estimate"]["cycles"], rel=0.02)
    assert sum(layer["cycles"] for layer in named) > 0.6 * costs["estimate"]["cycles"]
    assert "classifier/Gemm" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "output"),
    [
        ("convnext", "image-classification", "logits"),
        ("swin", "image-classification", "logits"),
        ("mobilevit", "image-classification", "logits"),
        ("segformer", "semantic-segmentation", "logits"),
        ("clip", "image-features", "features"),
        ("detr", "object-detection", "pred_boxes"),
        ("rt-detr", "object-detection", "pred_boxes"),
    ],
)
def test_other_architectures_match_pytorch(name, task, output, calibration, tmp_path):
    torch, _ = models.libraries()
    model, processor = models.vision_model(name, tmp_path / "model")
    if name == "detr":  # Its size follows the photos, and the verdict counts what those of another shape lose.
        calibration = shutil.copytree(calibration, tmp_path / "wide", ignore=shutil.ignore_patterns("*[02468].png"))
    if name == "rt-detr":
        calibration = photos_with_clear_queries(model, processor, tmp_path / "clear")
    result = build(tmp_path / "model", tmp_path / "bundle", calibration=calibration, precision="fp16")
    assert result.task.name == task
    assert result.verdict == "good", result.verdict_reason
    assert result.placement.cpu_nodes == 0
    picture = photo(200, (61, 47) if name == "detr" else (90, 75))
    picture.save(tmp_path / "photo.png")
    cli_json("run", tmp_path / "bundle", "--input", tmp_path / "photo.png", "-o", tmp_path / "out.npz")
    if name == "clip":
        with torch.no_grad():
            expected = model.get_image_features(**processor(picture, return_tensors="pt")).pooler_output
    else:
        expected = in_pytorch(model, processor, picture)[output]
    assert sqnr_db(np.load(tmp_path / "out.npz")[output][0], expected.numpy()) > 30
    if name == "detr":
        (boxes,) = processor.post_process_object_detection(in_pytorch(model, processor, picture), 0.5, [(47, 61)])
        with inlay.Session(tmp_path / "bundle") as session:
            ours = session.predict(picture)["boxes"]
        assert len(ours) == len(boxes["boxes"]) > 0
        assert ours[0]["label"] == model.config.id2label[int(boxes["labels"][boxes["scores"].argmax()])]
        assert np.abs(boxes["boxes"].numpy() - ours[0]["box"]).max(axis=1).min() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "image-features"])
def test_a_model_of_timms(task, calibration, tmp_path):
    torch, _ = models.libraries()
    timm = pytest.importorskip("timm")
    model = models.timm_model(tmp_path / "model")
    result = build(tmp_path / "model", tmp_path / "bundle", calibration=calibration, task=task)
    assert (result.task.name, result.verdict) == (task or "image-classification", "good")
    picture = photo(300, (77, 52))
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)[None]
    with inlay.Session(tmp_path / "bundle") as session, torch.no_grad():
        ours = session.predict(picture)
        if task:
            expected = model.forward_head(model.forward_features(pixels), pre_logits=True)[0].numpy()
            assert sqnr_db(np.array(ours["embedding"]), expected) > 22
        else:
            expected = dict(zip(("ant", "bee", "cat"), model(pixels)[0].softmax(-1).tolist(), strict=True))
            assert {each["label"]: each["score"] for each in ours["top"]} == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_preprocessing_that_cannot_be_read_is_refused_and_never_guessed(tmp_path):
    _, transformers = models.libraries()
    models.vision_model("vit", tmp_path / "model")
    transformers.DonutImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"DonutImageProcessor.*\n.*\[images\]"):
        build(tmp_path / "model", tmp_path / "bundle")
    (tmp_path / "recipe.toml").write_text('shape = "pixel_values=1,3,32,32"\n[images]\nresize_to = 36\n')
    build(tmp_path / "model", tmp_path / "bundle", recipe=tmp_path / "recipe.toml")
    assert json.loads((tmp_path / "bundle/inlay.json").read_text())["task"]["images"]["resize_to"] == 36
