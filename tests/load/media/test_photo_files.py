"""Photos as people really save them: transparent, deep, HEIC, very large, and cut short."""

import io
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from inlay import InputError, Session
from inlay.graph.tensors import TensorSpec
from inlay.load.media.images import open_photo, upright_size
from inlay.load.media.photo_files import is_image
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.unstated_preprocessing import unstated_preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import open_samples
from tests.support import onnx_vision
from tests.support import published_models as models

PIXELS = TensorSpec("x", "uint8", (1, 8, 8, 3))


def read(path, how=None):
    samples = open_samples(path, [PIXELS], how or unstated_preprocessing(PIXELS))
    return np.concatenate([sample["x"] for sample in samples]), " ".join(samples.notes)


def turned():
    tags = Image.Exif()
    tags[274] = 6  # The camera was on its side.
    return tags


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_with_no_library_a_transparent_photo_is_what_a_viewer_shows(mode, tmp_path):
    drawing = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (0, 0, 4, 8))
    (drawing.quantize() if mode == "P" else drawing.convert(mode)).save(tmp_path / "drawing.png")
    for how in (None, Recipe.model_validate({"images": {"mean": 0}}).images):
        assert read(tmp_path, how)[0][0, 0, :, 0].tolist() == [0] * 4 + [255] * 4


def test_12_bits_saved_in_16_need_their_white_level(tmp_path):
    Image.fromarray(np.full((8, 8), 2048, np.uint16)).save(tmp_path / "sensor.png")
    with pytest.raises(InputError, match=r"sensor\.png has 16 bits a pixel and no value above 2,048.*\n.*white = 4095"):
        read(tmp_path)
    with pytest.raises(InputError, match="nearly black"):
        open_photo(tmp_path / "sensor.png", Preprocessing())
    assert (read(tmp_path, Preprocessing(white=4095))[0] == 128).all()
    # Beside a bright photo it is only a dark one.
    Image.fromarray(np.full((8, 8), 65535, np.uint16)).save(tmp_path / "sun.png")
    assert read(tmp_path)[0][:, 0, 0, 0].tolist() == [8, 255]


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.heif", "photo", "photo.jpg"])
def test_a_heic_photo_is_read_upright_and_no_opener_is_registered(name, tmp_path):
    heif = pytest.importorskip("pillow_heif")
    photo = models.photo(0, (96, 64))
    heif.from_pillow(photo).save(tmp_path / name, quality=95, exif=turned().tobytes())
    assert is_image(tmp_path / name)
    expected = np.asarray(photo.transpose(Image.Transpose.ROTATE_270), float)
    assert np.abs(open_photo(tmp_path / name) - expected).mean() < 2
    assert upright_size(tmp_path / name) == (96, 64)
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("name", ["photo.heic", "photo"])
def test_without_its_extra_a_heic_photo_is_an_error_and_not_left_out(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    models.photo(0).save(tmp_path / "other.png")
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    with pytest.raises(InputError, match=rf'{name} is a HEIC photo.*\n.*"heic" extra'):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["avif", "webp", "jpg", "png", "tiff"])
def test_other_formats_are_read_upright(suffix, tmp_path):
    photo = models.photo(0, (96, 64))
    photo.save(file := tmp_path / f"photo.{suffix}", exif=turned(), **({} if suffix == "tiff" else {"quality": 95}))
    assert np.abs(open_photo(file) - np.asarray(photo.transpose(Image.Transpose.ROTATE_270), float)).mean() < 3
    assert upright_size(file) == (96, 64)


def test_a_format_that_cannot_be_read_is_never_left_out_or_taken_for_its_preview(tmp_path):
    for name, words in (("a.jxl", "unknown format"), ("b.NEF", "raw file"), ("c.tif", "preview")):
        models.photos(folder := tmp_path / name[0], 1)
        if name == "a.jxl":
            (folder / name).write_bytes(b"\xff\x0a" + bytes(100))
        else:
            models.photo(0).save(folder / name, "TIFF", tiffinfo={254: 1})
        with pytest.raises(InputError, match=f"{name} .*{words}"):
            read(folder)


@pytest.mark.slow
def test_a_jpeg_of_108_megapixels_is_read_with_no_warning(tmp_path):
    Image.new("L", (12_000, 9_000), 77).save(tmp_path / "large.jpg")
    with warnings.catch_warnings(action="error"):
        assert (read(tmp_path)[0] == 77).all()


def test_a_photo_past_the_limit_is_refused_by_its_header(tmp_path):
    Image.new("L", (1, 1)).save(content := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    whole = content.getvalue()
    (tmp_path / "vast.png").write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    with pytest.raises(InputError, match=r"vast\.png has 20,000 x 20,000 pixels, and Inlay reads up to 250,000,000"):
        read(tmp_path)


@pytest.mark.parametrize("kept", [0, 10, 300, 2000])
def test_a_cut_jpeg_is_named(kept, tmp_path):
    models.photo(0, (400, 300)).save(content := io.BytesIO(), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(content.getvalue()[:kept])
    with pytest.raises(InputError, match=r"cut\.jpg cannot be read as an image"):
        open_photo(tmp_path / "cut.jpg")


@pytest.mark.slow
def test_predict_on_four_threads_touches_no_state_of_the_process(tmp_path, monkeypatch):
    model = onnx_vision.model_folder(tmp_path / "model", {"image_processor_type": "ViTImageProcessor", "size": 16})
    bundle = models.build(model, tmp_path / "bundle").output
    files = sorted(models.photos(tmp_path / "photos", 8).iterdir())
    during = []
    load = ImageFile.ImageFile.load

    def state():
        return list(warnings.filters), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES

    def observed(image):
        during.append(state())
        return load(image)

    with Session(bundle) as session, ThreadPoolExecutor(4) as pool:
        alone = [session.predict(file) for file in files]
        before = state()
        monkeypatch.setattr(ImageFile.ImageFile, "load", observed)
        assert list(pool.map(session.predict, files * 4)) == alone * 4
    assert len(during) >= 32
    assert all(seen == before for seen in [*during, state()])


def test_a_sliver_and_padding_keep_their_place_on_the_photo():
    spec = TensorSpec("x", "uint8", (1, 64, 64, 3))
    padded = Preprocessing(resize="pad", fill=114)
    photo = Image.new("RGB", (200, 100), (9, 9, 9))
    assert padded.array(photo, spec)[[15, 16, 47, 48], 0, 0].tolist() == [114, 9, 9, 114]
    assert padded.region(photo, spec) == (0, -50, 200, 150)
    assert "centre it on 64x64 pixels of the colour (114)" in padded.instructions(spec)
    sliver = Image.new("RGB", (60_000, 1), (9, 9, 9))  # It would be resized to 246 million pixels.
    assert (Preprocessing(resize_to=64).array(sliver, spec) == 9).all()
