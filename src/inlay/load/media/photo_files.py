"""Open a photo's file, without changing any setting of Pillow's or of Python's, which other threads share."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from inlay.errors import InputError

MOST_PIXELS = 250_000_000  # Phones give up to 200 million.
# PostScript and Windows metafiles are programs, and Pillow knows the others only by their headers.
_NOT_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_NEVER_IMAGES = (".npy", ".npz", ".raw", ".pb", ".txt", ".csv", ".json", ".xml")
# Many of these are TIFF files, of which Pillow would read a small preview as if it were the photo.
_CAMERA_RAW = (".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw")
_OTHER_PHOTOS = (".heic", ".heif", ".hif", ".avif", ".jxl", ".jxr", ".exr", ".hdr", ".mpo")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_HEADER_BYTES = 16
# The lowest bit of this tag marks a smaller copy of another image in the file.
_TIFF_SUBFILE_TYPE = 254
_SAVE_AS_JPEG = "save it as JPEG or PNG"


def is_image(path: Path) -> bool:
    """By its suffix, so that a photo that cannot be read is reported and not passed over, or else by its content."""
    suffix = path.suffix.lower()
    if suffix in _NEVER_IMAGES:
        return False
    if suffix in _CAMERA_RAW or suffix in _OTHER_PHOTOS or Image.registered_extensions().get(suffix) in _formats():
        return True
    try:
        with path.open("rb") as stream:
            header = stream.read(_HEADER_BYTES)
            return _is_heif(header) or _opened_by_pillow(stream, header) is not None
    except Exception:  # The decoders' errors have no common base.
        return False


@contextlib.contextmanager
def opened_photo(file: Path | BinaryIO) -> Iterator[Image.Image]:
    """The image, which is decoded when its pixels are first used. A fault in it is an error that names the file."""
    name = str(file) if isinstance(file, Path) else "the data"
    try:
        if isinstance(file, Path):
            with file.open("rb") as stream:
                yield _open(stream, name)
        else:
            yield _open(file, name)
    except InputError:
        raise
    except Exception as error:  # The decoders' errors have no common base.
        raise InputError(
            f"{name} cannot be read as an image ({str(error)[:120] or type(error).__name__}).",
            "copy it again if it is damaged, or leave it out",
        ) from None


def _open(stream: BinaryIO, name: str) -> Image.Image:
    if name.lower().endswith(_CAMERA_RAW):
        raise InputError(f"{name} is a camera's raw file, which must be developed first.", _SAVE_AS_JPEG)
    header = stream.read(_HEADER_BYTES)
    image = _opened_by_pillow(stream, header)
    if image is None and _is_heif(header):
        image = _opened_as_heif(stream, name)
    if image is None:
        raise InputError(f"{name} cannot be read as an image: it is damaged, or of an unknown format.", _SAVE_AS_JPEG)
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(_TIFF_SUBFILE_TYPE, 0) & 1:
        raise InputError(f"{name} starts with a preview, as a camera's raw file does.", _SAVE_AS_JPEG)
    if image.width * image.height > MOST_PIXELS:
        raise InputError(
            f"{name} has {image.width:,} x {image.height:,} pixels, and Inlay reads up to {MOST_PIXELS:,}.",
            "save it at a smaller size",
        )
    return image


def _opened_by_pillow(stream: BinaryIO, header: bytes) -> Image.Image | None:
    """`Image.open` takes a large photo for an attack unless a global is changed, so its decoders are asked here."""
    for name in _formats():
        decoder, accepts = Image.OPEN[name]
        if accepts:
            answer = accepts(header)
            # An answer in words says that this build of Pillow lacks the decoder.
            if not answer or isinstance(answer, str):
                continue
        stream.seek(0)
        # These are the errors by which a decoder says that the file is not of its format.
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
            return decoder(stream, "")
    return None


def _is_heif(header: bytes) -> bool:
    return header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS


def _opened_as_heif(stream: BinaryIO, name: str) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError(
            f"{name} is a HEIC photo, and reading it needs pillow-heif, which is not installed.",
            'install Inlay with its "heic" extra: pip install ".[heic]"',
        ) from None
    stream.seek(0)
    return HeifImageFile(stream)  # type: ignore[no-untyped-call]


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_OPENED]
