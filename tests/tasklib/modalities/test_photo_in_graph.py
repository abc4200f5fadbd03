"""A photo's preprocessing as a graph gives the very numbers that Inlay's own does, with Pillow."""

import numpy as np
import pytest

from inlay.graph.expressions import HostGraph
from inlay.graph.tensors import TensorSpec
from inlay.load.media.frames import frame_shape
from inlay.load.media.library_size import LibrarySize
from inlay.load.media.preprocessing import Preprocessing
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from tests.support.task_graphs import give, session_of

HEIGHT, WIDTH = 20, 28
FLOATS = TensorSpec("x", "float32", (1, 3, HEIGHT, WIDTH))
SIZES = [(HEIGHT, WIDTH), (40, 56), (30, 42), (1, 1), (2, 90), (75, 3), (7, 9), (97, 131), (131, 97), (300, 400)]
SIZES += np.random.default_rng(0).integers(4, 120, (20, 2)).tolist()
GEOMETRIES = {
    "as little as possible is cut": {},
    "a shorter side": {"resize_to": 31},
    "a shorter side, as torchvision crops it": {"resize_to": 31, "odd_margin": "round"},
    "a shorter side that leaves a border": {"resize_to": 17, "odd_margin": "round", "fill": (1, 2, 3)},
    "a size": {"resize_to": (25, 33)},
    "stretched": {"resize": "stretch"},
    "covered": {"resize": "cover", "resize_to": (24, 30)},
    "padded": {"resize": "pad", "fill": 114},
    "cropped first": {"resize": "stretch", "crop_first": (0.875, 1.2)},
}


def in_graph(steps, spec):
    encoder = PhotoEncoder({"graph": [spec]}, steps)
    host = HostGraph()
    item = encoder.encode_in(host, "graph")
    give(host, "x", item.arrays["x"].reshape(*spec.shape), len(spec.shape))
    give(host, "region", item.region, 1)
    give(host, "size", item.size, 1)
    return encoder, session_of(host)


def assert_same(steps, spec=FLOATS, sizes=SIZES):
    encoder, run = in_graph(steps, spec)
    random = np.random.default_rng(1)
    for size in sizes:
        held, expected = encoder.held_and_encoded(random.integers(0, 256, (*size, 3), np.uint8), "graph")
        ours = run(**held)
        np.testing.assert_array_equal(ours["x"], expected.arrays["x"], err_msg=str(size))
        np.testing.assert_allclose(ours["region"], expected.region, atol=1e-4)
        assert tuple(ours["size"]) == expected.size


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_each_way_to_the_inputs_size(geometry):
    assert_same(Preprocessing(filter="bicubic", **GEOMETRIES[geometry]))


@pytest.mark.parametrize("resize_to", [None, 31])
@pytest.mark.parametrize("resampling", ["nearest", "box", "bilinear", "hamming", "lanczos"])
def test_each_of_pillows_filters(resampling, resize_to):
    assert_same(Preprocessing(filter=resampling, resize_to=resize_to))


def test_a_letterbox_with_no_antialiasing():
    assert_same(Preprocessing(resize="pad", fill=114, antialias=False, mean=0, std=1))


@pytest.mark.parametrize(
    "spec",
    [
        TensorSpec("x", "uint8", (1, HEIGHT, WIDTH, 3)),
        TensorSpec("x", "float32", (1, 1, HEIGHT, WIDTH)),
        TensorSpec("x", "uint8", (1, HEIGHT, WIDTH, 1)),
    ],
    ids=str,
)
def test_each_layout_of_the_input(spec):
    assert_same(Preprocessing(resize="pad", fill=(9, 99, 200), channels="bgr"), spec)


@pytest.mark.parametrize("frame", ["rgb8", "bgr8", "nv12"])
def test_a_cameras_frame_of_the_models_size_or_another(frame):
    spec = TensorSpec("x", "uint8", frame_shape(frame, HEIGHT, WIDTH), frame=frame)
    assert_same(Preprocessing(resize_to=31), spec)


@pytest.mark.parametrize(
    "rule",
    [
        LibrarySize(rule="fixed", sides=(HEIGHT, WIDTH)),
        LibrarySize(rule="shorter_side", sides=(HEIGHT, 30), multiple=4, rounding="up"),
        LibrarySize(rule="within", sides=(22, 30), multiple=4, rounding="down"),
        LibrarySize(rule="least_change", sides=(HEIGHT, WIDTH), multiple=4),
    ],
    ids=lambda rule: rule.rule,
)
def test_no_border_where_the_library_rounds_to_the_inputs_size(rule):
    sizes = [(height, 100) for height in range(60, 90)] + [(100, 70), (HEIGHT, 27)]
    assert (HEIGHT, WIDTH) in {rule.of(size) for size in sizes}
    assert_same(Preprocessing(resize="pad", library_size=rule), sizes=sizes)


def test_an_empty_photo_and_an_odd_frame_fail_with_the_cause():
    _, run = in_graph(Preprocessing(), FLOATS)
    with pytest.raises(Exception, match="the photo has no pixels"):
        run(photo=np.zeros((0, 5, 3), np.uint8))
    _, run = in_graph(Preprocessing(), TensorSpec("x", "uint8", frame_shape("nv12", HEIGHT, WIDTH), frame="nv12"))
    with pytest.raises(Exception, match="does not have a size of NV12"):
        run(photo=np.zeros((10, 8), np.uint8))
