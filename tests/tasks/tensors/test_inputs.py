"""ONNX files and samples as people really have them, and as they should not."""

import io
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import inlay
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import open_samples
from tests.support.commands import cli
from tests.support.networks import build, saved, small_cnn, with_cpu_middle, with_dynamic_axes, worst_sqnr

X, IDS = TensorSpec("x", "float32", (1, 3, 4)), TensorSpec("ids", "int64", (1, 5))
VALUES = np.random.default_rng(0).normal(size=(12, 1, 3, 4)).astype(np.float32)


def check(path, **options):
    return inlay.check(path, target="x-elite", **options)


def read(path, *inputs, how=None):
    samples = open_samples(path, inputs or [X], how or Preprocessing())
    listed = list(samples)
    assert len(listed) == samples.count
    return {name: np.stack([sample[name] for sample in listed]) for name in listed[0]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"<!DOCTYPE html><html>Not found</html>", "is a web page"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
    ],
)
def test_a_file_that_is_no_model(damage, message, tmp_path):
    model = saved(small_cnn, tmp_path)
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(inlay.InputError, match=message):
        check(model)


@pytest.mark.slow
def test_external_data_is_read_or_missed(tmp_path):
    model = saved(small_cnn, tmp_path)
    ir.save(ir.load(model), model, external_data="weights.bin")
    assert worst_sqnr(build(model), on="cpu") > 35
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(inlay.InputError, match=r"weights\.bin is missing"):
        check(model)


@pytest.mark.compiler
def test_an_unknown_operator_is_explained_by_check_and_refused_by_build(tmp_path):
    model = onnx.load(path := saved(with_cpu_middle, tmp_path))
    model.graph.node[4].domain = "acme"
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, path)
    assert '"acme"' in check(path).nodes[4].reason
    with pytest.raises(inlay.InputError, match=r'"Asinh4".*"acme"'):
        build(path)


def test_nan_in_a_weight(tmp_path):
    with pytest.raises(inlay.InputError, match=r'weight "c0".*NaN'):
        check(saved(lambda s: s.op("Mul", s.input([2]), [1.0, np.nan]), tmp_path))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (None, r'"x0".*\[batch, 3, 16, 16\].*\n.*--shape x0=1,3,16,16'),
        ("x=1,3,16,16", r'names "x".*\n.*"x0", "batch"'),
        ("x0=1,4,16,16", "does not fit"),
        ("x0=0,3,16,16", "not a shape"),
        ("batch=99999999", "the limit is"),
    ],
)
def test_a_shape_that_is_missing_or_wrong(shape, message, tmp_path):
    with pytest.raises(inlay.InputError, match=message):
        check(with_dynamic_axes(saved(small_cnn, tmp_path), "batch", 3, 16, 16), shape=shape)


@pytest.mark.slow
def test_the_command_gives_a_message_and_no_traceback(tmp_path):
    done = cli("build", tmp_path / "absent.onnx", "--target", "x-elite", "-o", tmp_path / "bundle")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, "next:  check the path")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path, x=VALUES, labels=np.arange(12)),
        lambda path: np.savez_compressed(path, x=VALUES.astype(">f8")),
        lambda path: np.savez(path, VALUES[:, 0]),
        lambda path: np.savez(path, x=np.asfortranarray(VALUES)),
    ],
    ids=["with labels", "compressed doubles", "unnamed and unbatched", "by columns"],
)
def test_an_npz_as_people_save_it(save, tmp_path):
    save(tmp_path / "samples.npz")
    assert np.array_equal(read(tmp_path / "samples.npz")["x"], VALUES)


@pytest.mark.parametrize("pattern", ["{name}/{index}.npy", "{name}_{index}.npy"])
def test_a_folder_of_npy_files(pattern, tmp_path):
    for index, x in enumerate(VALUES):
        for name, array in (("x", x), ("ids", np.full(5, index, np.int32))):
            (path := tmp_path / pattern.format(name=name, index=index)).parent.mkdir(exist_ok=True)
            np.save(path, array)
    (tmp_path / "._x_0.npy").write_bytes(b"what macOS adds")
    found = read(tmp_path, X, IDS)
    assert np.array_equal(found["x"], VALUES)
    assert (found["ids"].dtype, found["ids"][:, 0, 0].tolist()) == (np.int64, list(range(12)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": VALUES, "z": VALUES}, r'no array for the input "x".*holds "w", "z"'),
        ({"x": np.moveaxis(VALUES, 1, -1)}, "samples are channels-last, and the model is channels-first"),
        ({"x": VALUES[..., :3]}, r'"x".*\[12, 1, 3, 3\].*\n.*\[N, 1, 3, 4\]'),
        ({"x": VALUES.astype(np.uint8)}, r'"x".* is uint8, and the model takes float32'),
        ({"x": VALUES.astype(object)}, r'"x".* is object'),
        ({"x": VALUES[:0]}, '0 of "x"'),
        ({"x": np.where(np.arange(12)[:, None, None, None] == 7, np.nan, VALUES)}, 'sample 7 of "x".*NaN'),
    ],
)
def test_bad_samples(arrays, message, tmp_path):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(inlay.InputError, match=message):
        read(tmp_path / "samples.npz")


@pytest.mark.compiler
def test_images_of_any_kind_get_the_stated_preprocessing(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for name, mode, colour in (("a.PNG", "RGBA", (51, 51, 51, 255)), ("b.bmp", "L", 51), ("c.tif", "I;16", 51 * 257)):
        Image.new(mode, (40, 25), colour).save(photos / name)
    (photos / "notes.txt").write_text("not an image")
    found = read(photos, TensorSpec("x", "float32", (1, 3, 16, 16)))["x"]
    assert np.allclose(
        found.transpose(0, 1, 3, 4, 2), (0.2 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], atol=1e-5
    )

    turned, exif = Image.new("RGB", (4, 4)), Image.Exif()
    turned.paste((255, 0, 0), (0, 0, 4, 1))
    exif[0x0112] = 3  # upside down
    turned.save(photos / "d.png", exif=exif)
    pixels = read(photos, TensorSpec("x", "uint8", (1, 4, 4, 3)), how=Preprocessing(channels="bgr"))["x"][3, 0]
    assert (pixels[3, 0].tolist(), pixels[0, 0].tolist()) == ([0, 0, 255], [0, 0, 0])

    built = build(saved(small_cnn, tmp_path), calibration=photos)
    assert "less (0.485, 0.456, 0.406)" in built.warnings[0]
    assert Recipe.read(tmp_path / "bundle/recipe.toml").images == Preprocessing(transparency="on_white", basis="guess")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples(tmp_path):
    peaks = []
    for count in (40, 400):  # The closing check holds up to 32 of them.
        model = saved(lambda s: s.op("Relu", s.input([128, 128])), tmp_path, samples=count)
        tracemalloc.start()
        build(model, output=tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + model.with_suffix(".npz").stat().st_size / 20


def mutations(whole, count, reach=None):
    random = np.random.default_rng(0)
    for _ in range(count):
        data = bytearray(whole)
        for place in random.integers(reach or len(data), size=random.integers(1, 4)):
            data[place] = random.integers(256)
        yield bytes(data[: random.integers(len(data))] if random.random() < 0.1 else data)


def refusals(path, contents, action):
    """Anything but a clear refusal fails the test."""
    refused = 0
    for content in contents:
        path.write_bytes(content)
        try:
            action(path)
        except inlay.InputError:
            refused += 1
    return refused


@pytest.mark.slow
def test_fuzzed_models(tmp_path):
    def make(s):
        y = s.op("Conv", s.op("Pad", s.input([1, 1, 4, 4]), [0, 0, 1, 1] * 2), s.weight(2, 1, 1, 1), strides=[2, 2])
        y = s.op("AveragePool", y, kernel_shape=[2, 2], pads=[1, 0, 1, 0])
        return s.op("Einsum", s.op("Softmax", s.op("Transpose", y, perm=[0, 2, 3, 1])), equation="abcd->db")

    model = saved(make, tmp_path, opset=13)
    assert 100 < refusals(model, mutations(model.read_bytes(), 400), check) < 400


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_fuzzed_samples(save, tmp_path):
    save(buffer := io.BytesIO(), VALUES[:2])
    assert 100 < refusals(tmp_path / "samples.npz", mutations(buffer.getvalue(), 500), read) < 500


def test_fuzzed_recipes(tmp_path):
    text = b'model = "a.onnx"\nshape = {x = [1, 3]}\n[images]\nmean = 0.5\n[[nodes]]\nop = "Conv"\nplace = "cpu"\n'
    assert 100 < refusals(tmp_path / "recipe.toml", mutations(text, 500), Recipe.read) < 500
