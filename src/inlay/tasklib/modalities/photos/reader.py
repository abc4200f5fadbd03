"""The user's photos, in a file or a folder."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from inlay.errors import explain_os_errors
from inlay.load.media.images import made_up_photo, open_photo
from inlay.load.samples.dataset import left_out_note, photos_and_others
from inlay.load.samples.sample_files import files_under
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.modalities.reader import FileItems, ItemReader, check_item_count


class PhotoFiles(FileItems):
    def photo(self, source: Path) -> Image.Image:
        return open_photo(source)


class PhotoReader(ItemReader[Path, PhotoEncoder]):
    reads_as_tensors = True

    def read(self, path: Path) -> PhotoFiles:
        path = path.expanduser()
        with explain_os_errors(path):
            if not path.is_dir():
                path.stat()  # This raises if the file is not there.
                return PhotoFiles(path.name, [path], folder=path.parent)
            photos, others = photos_and_others(path, files_under(path))
        check_item_count(path, len(photos), "photos")
        return PhotoFiles(path.name, photos, left_out_note(path, others), folder=path)

    def batches(self, encoder: PhotoEncoder, sources: Sequence[Path], least: int) -> dict[str, list[Path]]:
        return {encoder.graph: list(sources)}

    def example(self) -> Image.Image:
        return made_up_photo()
