"""Photos, as files, bytes, Pillow images or arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import BaseModel

from inlay.load.media.preprocessing import Preprocessing
from inlay.tasklib.modalities.encoder import InputsByGraph
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder

if TYPE_CHECKING:
    from inlay.tasklib.modalities.photos.reader import PhotoReader


class PhotoSection(BaseModel):
    images: Preprocessing = Preprocessing()
    # The verdict rests on arrays that the user prepared, and `images` is only a guess at how.
    refuses_photos: bool = False


class Photos(EncodedModality[PhotoSection]):
    settings_model = PhotoSection

    def __init__(self) -> None:
        super().__init__("photos")

    def encoder(
        self, graphs: InputsByGraph, settings: PhotoSection, files: Mapping[str, bytes], *, finds_words: bool = False
    ) -> PhotoEncoder:
        return PhotoEncoder(graphs, settings.images, refuses_photos=settings.refuses_photos)

    def reader(self) -> PhotoReader:
        from inlay.tasklib.modalities.photos.reader import PhotoReader

        return PhotoReader()
