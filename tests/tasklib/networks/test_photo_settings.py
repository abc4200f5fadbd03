"""Where a build gets a photo's preprocessing and size from, and what its verdict says where those are not known."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import inlay
from inlay import InputError
from inlay.graph.tensors import Integers, TensorSpec
from inlay.load.models.image_processors import from_transformers
from inlay.load.models.unstated_preprocessing import unstated_preprocessing
from inlay.pipeline.export import export
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.labels import Labels
from inlay.tasks.object_detection.detections import Detections
from inlay.tasks.object_detection.queries import Queries
from tests.support import onnx_vision
from tests.support import published_models as models
from tests.support.commands import cli_json
from tests.support.published_models import build

DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 24, "longest_edge": 40}}
ANY_SIZE = {"shape": (1, 3, "height", "width")}


@pytest.fixture(autouse=True)
def no_library(monkeypatch):
    """As in the base install, where nothing can compare a build with the model's library."""
    installed = inlay.resources.installed_version
    absent = ("transformers", "timm", "torch")
    monkeypatch.setattr(inlay.resources, "installed_version", lambda name: None if name in absent else installed(name))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return models.photos(tmp_path_factory.mktemp("photos") / "photos", 10)


def photos_of(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        models.photo(number, size).save(folder / f"{number}.png")
    return folder


def stored(bundle, name):
    text = (Path(bundle) / name).read_text()
    return json.loads(text) if name.endswith(".json") else tomllib.loads(text)


def input_shape(bundle):
    (component,) = stored(bundle, "inlay.json")["components"].values()
    return component["inputs"][0]["shape"]


def readme(bundle, folder):
    export(bundle, folder, "device")
    return " ".join((folder / "README.md").read_text().split())


@pytest.mark.slow
def test_an_onnx_folder_has_its_classs_defaults_also_as_plain_tensors(photos, tmp_path):
    processor = {"feature_extractor_type": "EfficientNetFeatureExtractor", "size": 16}
    model = onnx_vision.model_folder(tmp_path / "model", processor, "EfficientNetForImageClassification")
    for name, source in (("task", model), ("tensors", model / "model.onnx")):
        result = build(source, tmp_path / name, calibration=photos, precision="w8a16")
        images = stored(result.output, "recipe.toml")["images"]
        assert (images["mean"], images["std"], images["filter"]) == ([0.5] * 3, [0.25] * 3, "bicubic")
        assert result.verdict == "good"


@pytest.mark.slow
def test_the_nested_config_comes_first_and_an_unknown_class_can_be_described(tmp_path):
    model = onnx_vision.model_folder(tmp_path / "model", {"image_processor_type": "ViTImageProcessor"})
    nested = {"image_processor": {"image_processor_type": "DonutImageProcessor"}, "processor_class": "DonutProcessor"}
    (model / "processor_config.json").write_text(json.dumps(nested))
    with pytest.raises(InputError, match=r"DonutImageProcessor.*\n.*\[images\]"):
        build(model, tmp_path / "bundle")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[images]\nresize = "pad"\n')
    assert (
        stored(build(model, tmp_path / "bundle", recipe=recipe).output, "inlay.json")["task"]["images"]["resize"]
        == "pad"
    )


@pytest.mark.slow
def test_the_size_is_the_librarys_for_a_typical_photo_and_other_shapes_are_never_good(tmp_path):
    model = onnx_vision.model_folder(tmp_path / "model", DETR, **ANY_SIZE)
    alike = photos_of(tmp_path / "alike", [(60, 90)] * 5 + [(120, 180)] * 4)
    result = build(model, tmp_path / "a", calibration=alike, precision="w8a16")
    assert (input_shape(result.output), result.verdict, result.warnings) == ([1, 3, 36, 24], "good", ())

    mixed = photos_of(tmp_path / "mixed", [(60, 90)] * 2 + [(80, 60)] * 6 + [(200, 50)])
    result = build(model, tmp_path / "b", calibration=mixed, precision="w8a16")
    assert (input_shape(result.output), result.verdict) == ([1, 3, 24, 32], "unchecked")
    assert "gives 3 of the 9 calibration photos another size" in result.verdict_reason
    assert inlay.verify(result.output, on="cpu").verdict == "unchecked"
    assert inlay.build(recipe=tmp_path / "b/recipe.toml", output=tmp_path / "again").verdict == "unchecked"


@pytest.mark.slow
def test_with_no_photos_or_another_shape_the_size_is_not_known_to_be_harmless(tmp_path):
    model = onnx_vision.model_folder(tmp_path / "model", DETR, **ANY_SIZE)
    alike = photos_of(tmp_path / "alike", [(80, 60)] * 8)
    result = build(model, tmp_path / "a")
    assert input_shape(result.output) == [1, 3, 24, 32]
    assert inlay.verify(result.output, input=alike, on="cpu").verdict == "unchecked"
    options = {"shape": "pixel_values=1,3,20,20", "task": "image-classification", "precision": "w8a16"}
    result = build(model, tmp_path / "b", calibration=alike, **options)
    assert (input_shape(result.output), result.verdict) == ([1, 3, 20, 20], "unchecked")


@pytest.mark.parametrize(
    ("integers", "basis", "black", "white"),
    [
        (("uint8", 1 / 128, 128), "range", -1, 127 / 128),
        (("int8", 1 / 255, -128), "range", 0, 1),
        (("int8", 2 / 255, -1), "range", -254 / 255, 256 / 255),
        (("uint8", 1, 0), "range", 0, 255),
        (("int8", 0.01865845, -14), "range", -0.485 / 0.229, 0.515 / 0.229),
        (("uint8", 0.0125, 131), "guess", -1.6375, 1.55),
        (("int16", 1 / 32767, 0), "guess", -0.485 / 0.229, 0.515 / 0.229),
    ],
)
def test_a_quantized_inputs_own_range_settles_its_values(integers, basis, black, white):
    spec = TensorSpec("x", "float32", (1, 1, 2, 3), Integers(*integers))
    how = unstated_preprocessing(spec)
    photo = models.Image.fromarray(np.array([[0, 255]], np.uint8))
    assert how.basis == basis
    assert how.array(photo, spec)[0, :, 0] == pytest.approx([black, white], abs=1e-4)


@pytest.mark.compiler
def test_a_quantized_model_needs_no_recipe(photos, tmp_path):
    model = onnx_vision.model_file(tmp_path / "model.onnx", input_encoding=(np.float32(1 / 128), np.uint8(128)))
    result = build(model, tmp_path / "bundle", calibration=photos, precision="w8a16")
    assert result.verdict == "good"
    text = readme(result.output, tmp_path / "app")
    assert "multiply by 0.0078125; subtract (1); divide by (1)" in text
    assert "does not state the order of the colours" in text


@pytest.mark.slow
def test_a_guess_is_never_good_and_never_stated_as_a_fact(photos, tmp_path):
    model = onnx_vision.model_file(tmp_path / "model.onnx")
    result = build(model, tmp_path / "bundle", calibration=photos, precision="w8a16")
    assert (result.verdict, "is a guess" in result.verdict_reason) == ("unchecked", True)
    assert inlay.verify(result.output, on="cpu").verdict == "unchecked"
    assert "check this guess" in readme(result.output, tmp_path / "app")

    text = (tmp_path / "bundle/recipe.toml").read_text()
    for verdict, recipe in (("unchecked", text), ("good", text.replace('basis = "guess"', ""))):
        (tmp_path / "recipe.toml").write_text(recipe)
        assert inlay.build(recipe=tmp_path / "recipe.toml", output=tmp_path / verdict).verdict == verdict


@pytest.mark.slow
def test_verify_and_run_say_so_where_they_are_the_first_to_guess(photos, tmp_path):
    bundle = build(onnx_vision.model_file(tmp_path / "model.onnx"), tmp_path / "bundle").output
    ran = cli_json("run", bundle, "--input", photos, "-o", tmp_path / "out.npz")
    assert "which is a guess" in ran["warnings"][0]
    verified = inlay.verify(bundle, input=photos, on="cpu")
    assert (verified.verdict, "is a guess" in verified.verdict_reason) == ("unchecked", True)
    assert "Prepare the inputs as for the original model" in readme(bundle, tmp_path / "app")


@pytest.mark.slow
def test_photos_follow_the_range_of_the_calibration_arrays_or_are_refused(photos, tmp_path):
    model = onnx_vision.model_file(tmp_path / "model.onnx")
    for peak in (1, 7):
        arrays = np.random.default_rng(0).uniform(-peak, peak, (8, 1, 3, 16, 16)).astype(np.float32)
        np.savez(tmp_path / f"{peak}.npz", pixel_values=arrays)
        build(model, tmp_path / str(peak), calibration=tmp_path / f"{peak}.npz", precision="w8a16")
    ran = cli_json("run", tmp_path / "1", "--input", photos, "-o", tmp_path / "out.npz")
    assert "less (0.5), over (0.5)." in ran["warnings"][0]
    with pytest.raises(InputError, match=r"nothing says how a photo becomes.*from -7 to 7.*\n.*\[images\]"):
        inlay.verify(tmp_path / "7", input=photos, on="cpu")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("labels", [None, 1, 3, 40])
@pytest.mark.parametrize("name", ["Detr", "Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr", "RfDetr"])
def test_a_detector_gives_its_librarys_boxes(name, labels):
    """With two labels, the config has no `id2label`. With forty, more boxes pass than the library keeps."""
    torch, transformers = models.libraries()
    known = {index: f"thing {index}" for index in range(labels or 0)}
    classes = (labels or 2) + (name in ("Detr", "Yolos"))
    random = np.random.default_rng(0)
    outputs = {"logits": random.normal(0, 3, (1, 30, classes)), "pred_boxes": random.random((1, 30, 4))}
    files = SimpleNamespace(name="it", config={}, image_processor={"image_processor_type": f"{name}ImageProcessor"})
    head = Queries.of(Described("it", files, {key: array.shape for key, array in outputs.items()}, known, [], {}))
    ours = head.answer(Item("graph", {}, region=(0, 0, 640, 480)), head.read({}, outputs))["boxes"]

    tensors = SimpleNamespace(**{key: torch.from_numpy(array) for key, array in outputs.items()})
    processor = getattr(transformers, f"{name}ImageProcessor")()
    (theirs,) = processor.post_process_object_detection(tensors, target_sizes=[(480, 640)])
    order = theirs["scores"].argsort(descending=True)
    assert len(ours) == len(order) > 0
    assert [box["label"] for box in ours] == [known.get(int(at), f"LABEL_{at}") for at in theirs["labels"][order]]
    np.testing.assert_allclose([box["score"] for box in ours], theirs["scores"][order])
    np.testing.assert_allclose([box["box"] for box in ours], theirs["boxes"][order], atol=1e-3)


def test_a_detector_gets_a_photo_of_another_shape_between_black_borders():
    how = from_transformers(DETR | {"do_normalize": False}, "it").at((24, 32))
    encoder = PhotoEncoder({"graph": [TensorSpec("x", "float32", (1, 3, 24, 32))]}, how)
    item = encoder.encode(np.full((240, 160, 3), 255, np.uint8))
    assert item.arrays["x"][0, 0, 0].round().tolist() == [0] * 8 + [1] * 16 + [0] * 8
    inside, spilling, in_the_border = [0.25, 0, 0.5, 0.5], [0.5, 0.5, 0.9, 1], [0, 0, 0.2, 1]
    reading = Detections(np.zeros(3, int), np.array([0.9, 0.8, 0.7]), np.array([inside, spilling, in_the_border]))
    answer = Queries(logits="a", boxes="b", labels=("cat",), has_no_object=True).answer(item, reading)
    assert [box["box"] for box in answer["boxes"]] == [[0, 0, 80, 120], [80, 120, 160, 240]]
    # The library makes this one 24 x 32 too, though 32.9 is nearer to its shape.
    assert encoder.encode(np.full((240, 329, 3), 255, np.uint8)).arrays["x"].min() > 0.99


@pytest.mark.parametrize(("config", "classes"), [({}, 3), ({"num_labels": 5}, 6), ({}, 2)])
def test_the_heads_width_tells_for_a_processor_of_an_unknown_class(config, classes):
    files = SimpleNamespace(name="it", config=config, image_processor={"image_processor_type": "Other"})
    head = Queries.of(Described("it", files, {"logits": (1, 9, classes), "pred_boxes": (1, 9, 4)}, {}, [], {}))
    assert head.has_no_object == (classes != 2)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("problem", [None, "regression", "multi_label_classification", "single_label_classification"])
def test_a_classifier_gives_its_librarys_scores(problem, count):
    torch, transformers = models.libraries()
    logits = np.random.default_rng(0).normal(0, 2, (1, count))
    head = Labels.of(
        Described("it", SimpleNamespace(config={"problem_type": problem}), {"logits": (1, count)}, {}, [], {})
    )
    ours = head.answer(Item("graph", {}), head.read({}, {"logits": logits}))["top"]

    config = transformers.ViTConfig(num_labels=count)
    config.problem_type = problem
    pipeline = SimpleNamespace(model=SimpleNamespace(config=config))
    theirs = transformers.ImageClassificationPipeline.postprocess(pipeline, {"logits": torch.from_numpy(logits)})
    assert ours == [{"label": entry["label"], "score": pytest.approx(entry["score"])} for entry in theirs]


@pytest.mark.slow
def test_one_cut_photo_takes_no_others_result_with_it(photos, tmp_path):
    model = onnx_vision.model_folder(tmp_path / "model", {"image_processor_type": "ViTImageProcessor", "size": 16})
    bundle = build(model, tmp_path / "bundle", calibration=photos, precision="fp16").output
    folder = photos_of(tmp_path / "mixed", [(40, 30)] * 2)
    models.photo(0, (200, 200)).save(cut := folder / "0_cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1000])
    report = cli_json("run", bundle, "--input", folder, status=2)
    assert [result["input"] for result in report["results"]] == ["0.png", "1.png"]
    assert [failure["input"] for failure in report["failures"]] == ["0_cut.jpg"]
