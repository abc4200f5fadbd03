"""`--pixels`, and inputs of bytes, which stay bytes."""

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay import InputError
from inlay.graph.closeness import sqnr_db
from inlay.graph.cpu import CpuModel
from inlay.load.media.frames import to_frame, to_rgb
from inlay.pipeline.export import export
from inlay.pipeline.recipes import gather
from inlay.tasklib.choice import match_task
from inlay.tflite.flatbuffer import load
from tests.support import networks, tflite_files, untouched_files
from tests.support.vendors import needs_emulator, needs_micro
from tests.support.yolo_models import SQUARES, detector, photo

U55 = pytest.param("ethos-u55-128", marks=needs_micro)
HEXAGON = pytest.param("qcs6490", marks=needs_emulator)
IMAGES = {
    "from 0 to 1": "mean = 0\nstd = 1",
    "ImageNet's": "",
    "BGR about 0": 'channels = "bgr"\nscale = 1\nmean = 128\nstd = 1',
}


def input_type(bundle):
    """That of the file which goes to the compiler."""
    for path in (bundle / "portable").glob("*.tflite"):
        return load(path).inputs[0].dtype
    return ir.load(next((bundle / "portable").glob("*.onnx"))).graph.inputs[0].dtype.numpy().name


def test_nv12_has_the_colours_of_bt601():
    """These are the standard's own bytes for black, white, red and blue."""
    for rgb, yuv in [
        (0, (16, 128, 128)),
        (255, (235, 128, 128)),
        ((255, 0, 0), (81, 90, 240)),
        ((0, 0, 255), (41, 240, 110)),
    ]:
        frame = to_frame(np.full((2, 2, 3), rgb, float), "nv12")
        assert frame.ravel().tolist() == [*[yuv[0]] * 4, *yuv[1:]]
        np.testing.assert_allclose(to_rgb(frame, "nv12"), np.full((2, 2, 3), rgb), atol=1)


@pytest.mark.parametrize("shape", [(1, 3, 6, 8), (1, 6, 8, 3), (1, 1, 6, 8)])
@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("pixels", ["rgb8", "bgr8", "nv12"])
def test_the_graph_makes_of_a_frame_what_the_host_would(pixels, images, shape, tmp_path):
    model = networks.saved(lambda s: s.op("Neg", s.input(shape)), tmp_path)
    (tmp_path / "recipe.toml").write_text(f"[images]\n{IMAGES[images]}")
    match = match_task(gather(tmp_path / "recipe.toml", model=model, pixels=pixels))
    (component,) = match.task.tools().read(match.found, match.recipe).components
    (spec,) = component.inputs
    assert (spec.dtype, spec.shape) == ("uint8", (1, 9, 8, 1) if pixels == "nv12" else (1, 6, 8, 3))
    frame = {spec.name: np.random.default_rng(0).integers(0, 256, spec.shape, np.uint8)}
    (ours,) = CpuModel(component.model.clone()).run(frame).values()
    (expected,) = component.open_reference()(frame).values()
    assert sqnr_db(ours, expected) > 100


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("pixels", ["nv12", "bgr8"])
@pytest.mark.parametrize("target", [HEXAGON, U55])
def test_a_bundle_takes_a_cameras_frames_on_the_npu(target, pixels, photos, tmp_path):
    model = detector(tmp_path / "m.onnx", in_fractions=True)
    built = inlay.build(model, target=target, calibration=photos, pixels=pixels, output=tmp_path / "bundle")
    assert (built.verdict, built.placement.cpu_nodes, built.warnings) == ("good", 0, ()), built.verdict_reason
    assert input_type(tmp_path / "bundle") == "uint8"
    assert built.rewrites.get("colours_into_conv", 0) == (pixels == "bgr8")

    frame = to_frame(np.asarray(photo(), float), pixels).squeeze()
    with inlay.Session(built.output, on="emulator" if target == "qcs6490" else "cpu") as session:
        for item in (photo(), frame):
            boxes = {box["label"]: box["box"] for box in session.predict(item)["boxes"]}
            assert boxes == {label: pytest.approx(box, abs=1.5) for label, box in SQUARES.items()}
        with pytest.raises(InputError, match=f"takes frames of {pixels}"):
            session.predict(np.zeros((8, 8, 4), np.uint8))
    assert inlay.verify(built.output, on="cpu").verdict == "good"


@pytest.mark.slow
@pytest.mark.parametrize(("target", "calibrates"), [("x-elite", False), ("x-elite", True), ("ethos-u55-128", True)])
@pytest.mark.parametrize("pixels", ["rgb8", "nv12"])
def test_plain_tensors_take_frames_too_and_an_export_says_so(pixels, target, calibrates, photos, tmp_path):
    model = networks.saved(networks.small_cnn, tmp_path)
    (tmp_path / "recipe.toml").write_text("[images]")
    options = {"recipe": tmp_path / "recipe.toml", "pixels": pixels, "calibration": photos if calibrates else None}
    built = inlay.build(model, target=target, output=tmp_path / "bundle", **options)
    assert (built.verdict, built.placement.cpu_nodes) == ("good" if calibrates else "unchecked", 0), (
        built.verdict_reason
    )
    assert networks.worst_sqnr(built, photos, on="cpu") > 25
    export(built.output, tmp_path / "export", "device")
    texts = [path.read_text() for path in (tmp_path / "export").iterdir() if path.suffix in (".md", ".h")]
    assert pixels.removesuffix("8").upper() in "".join(texts)


@pytest.mark.parametrize(("shape", "cause"), [((1, 3, 5, 8), "even width and height"), ((4, 64), "of one photo")])
def test_a_model_that_can_take_no_such_frame_is_refused(shape, cause, tmp_path):
    model = networks.saved(lambda s: s.op("Neg", s.input(shape)), tmp_path)
    with pytest.raises(InputError, match=cause):
        inlay.build(model, target="x-elite", pixels="nv12", output=tmp_path / "bundle")


@needs_micro
@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("pixels", [None, "bgr8"])
@pytest.mark.parametrize("target", [HEXAGON, U55, "imxrt700"])
def test_a_quantized_files_uint8_input_stays_uint8(target, pixels, photos, tmp_path):
    model = tflite_files.saved(untouched_files.uint8_network, tmp_path)
    built = inlay.build(model, target=target, pixels=pixels, output=tmp_path / "bundle")
    assert input_type(tmp_path / "bundle") == "uint8"
    assert built.placement.cpu_nodes == (target == "imxrt700")
    assert networks.worst_sqnr(built, photos, on="cpu") > 30
    if pixels is None:
        integers = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)
        with inlay.Session(built.output, on="cpu") as session:
            from_reals = session.run({"in0": (integers.astype(np.float32) - 128) / 128})
            np.testing.assert_array_equal(session.run({"in0": integers})["y"], from_reals["y"])
    export(built.output, tmp_path / "export", "device")


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), [("qcs6490", "w8a16"), ("ethos-u55-128", "w8a8"), ("imx93", "w8a16")])
@pytest.mark.parametrize("pixels", [None, "nv12"])
def test_an_onnx_model_that_casts_its_bytes_takes_bytes(pixels, target, precision, photos, tmp_path):
    def make(s):
        x = s.op("Transpose", s.input([1, 12, 12, 3], np.uint8, high=256), perm=[0, 3, 1, 2])
        return s.op("Conv", s.op("Div", s.op("Cast", x, to=ir.DataType.FLOAT), 255.0), s.weight(8, 3, 3, 3))

    built = networks.build(
        networks.saved(make, tmp_path), target=target, precision=precision, pixels=pixels, calibration=photos
    )
    assert (built.verdict, built.placement.cpu_nodes, input_type(tmp_path / "bundle")) == ("good", 0, "uint8")
