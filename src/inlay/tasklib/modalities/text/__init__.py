"""Text, as one string or as a pair of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import BaseModel

from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.models.tokenizer.files import TOKENIZER
from inlay.tasklib.modalities.encoder import InputsByGraph
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.modalities.text.encoder import TextEncoder, TextSettings

if TYPE_CHECKING:
    from inlay.tasklib.modalities.text.reader import TextReader


class TextSection(BaseModel):
    text: TextSettings = TextSettings(padding_token=0)


class Text(EncodedModality[TextSection]):
    item_options = ("prompt_name", "truncation")
    has_built_in_items = True
    settings_model = TextSection
    file_names = (TOKENIZER,)

    def __init__(self, texts_per_item: range = range(1, 2)) -> None:
        super().__init__("text")
        self.texts_per_item = texts_per_item

    def encoder(
        self, graphs: InputsByGraph, settings: TextSection, files: Mapping[str, bytes], *, finds_words: bool = False
    ) -> TextEncoder:
        tokenizer = EncoderTokenizer(files[TOKENIZER].decode(errors="replace"), TOKENIZER)
        return TextEncoder(
            graphs, tokenizer, settings.text, texts_per_item=self.texts_per_item, finds_words=finds_words
        )

    def reader(self) -> TextReader:
        from inlay.tasklib.modalities.text.reader import TextReader

        return TextReader(self.texts_per_item)
