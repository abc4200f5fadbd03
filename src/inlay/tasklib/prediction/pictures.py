"""`inlay run --draw`: a folder with each photo and its answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from inlay.errors import InputError, explain_os_errors
from inlay.files import written_whole
from inlay.load.media.images import open_photo
from inlay.tasklib.prediction.drawing import drawn

# A picture has this comment, by which a later run knows that it may replace it.
_COMMENT = b"Drawn by Inlay"
_QUALITY = 90


class Pictures:
    """Each is a JPEG at its photo's path, with .jpg added unless that is its suffix already."""

    def __init__(self, folder: Path, photos: Path, names: Sequence[str]) -> None:
        """Any file that would be lost is refused here, before the slow work."""
        self._folder = folder.expanduser()
        with explain_os_errors(folder):
            if self._folder.resolve().is_relative_to(photos.expanduser().resolve()):
                raise InputError(f"{folder} is among the photos, where a later run would read it.", "draw elsewhere")
            if self._folder.exists() and not self._folder.is_dir():
                raise InputError(f"{folder} is a file.", "name a folder to draw in")
            for name in names:
                path = self._path(name)
                if path.exists() and not _is_a_drawing(path):
                    raise InputError(f"{path} is there already, and Inlay did not draw it.", "name another folder")
        if len({self._path(name) for name in names}) < len(names):
            raise InputError("two photos would get the same picture, as a.png and a.png.jpg do.", "rename one")

    def _path(self, name: str) -> Path:
        if Path(name).suffix.lower() not in (".jpg", ".jpeg"):
            name += ".jpg"
        return self._folder / name

    def add(self, name: str, photo: Path, answer: Mapping[str, Any]) -> None:
        picture = drawn(open_photo(photo), answer)
        with written_whole(self._path(name)) as file:
            picture.save(file, "JPEG", quality=_QUALITY, comment=_COMMENT)


def _is_a_drawing(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == _COMMENT
    except OSError:
        return False
