"""Photos in a chat's messages, and the rows of embeddings that take their places in a prompt."""

import base64
import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.load.media.preprocessing import Preprocessing
from inlay.models.chat import Messages
from inlay.models.tokenizer import Tokenizer
from inlay.models.vision.layout import PhotoLayout
from inlay.tasklib.generation.spans import PromptItem, RowSpan, flatten
from inlay.tasklib.modalities.photos.encoder import as_photo

MAX_PHOTOS = 32
# A small file can hold a huge photo, and all those of a prompt are in memory at once.
MAX_PIXELS = 400_000_000
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
# From a tile's pixels, this gives its rows.
EncodeTile = Callable[[Floats], Floats]


class TileSpan(RowSpan):
    """A tile goes by its pixels, and is encoded only if the decoder has to read it."""

    def __init__(self, tile: Image.Image, layout: PhotoLayout, encode: EncodeTile) -> None:
        sha256 = hashlib.sha256(tile.tobytes()).hexdigest()
        super().__init__(sha256, layout.rows_per_tile, layout.row_token, attends_both_ways=layout.attends_both_ways)
        self._tile = tile
        self._layout = layout
        self._encode = encode

    @property
    def pixels(self) -> Floats:
        return self._layout.pixels(self._tile)

    @functools.cached_property
    def rows(self) -> Floats:
        return self._encode(self.pixels)


class PhotoPrompts:
    def __init__(self, tokenizer: Tokenizer, layout: PhotoLayout, encode: EncodeTile) -> None:
        self.layout = layout
        self._encode = encode
        spellings = {number: text for text, number in tokenizer.added_tokens.items()}
        self._row_text = spellings[layout.row_token]

    def marked_up(self, rendered: str, photos: Sequence[Image.Image], edge: int | None) -> str:
        """Put each photo's text where the template has marked it. A user's own text is guarded, and marks nothing."""
        first, *after_each = rendered.split(self.layout.markup.marker)
        if len(after_each) != len(photos):
            raise InputError(
                f"the model's chat template marks {len(after_each)} photos, and the messages have {len(photos)}.",
                "correct the template",
            )
        text = first
        for photo, following in zip(photos, after_each, strict=True):
            text += self.layout.text(self.layout.grid(photo.size, edge), self._row_text) + following
        return text

    def items(self, tokens: Sequence[int], photos: Sequence[Image.Image], edge: int | None) -> list[PromptItem]:
        """The tokens of the marked-up text, with the tiles' rows in their places."""
        spans = []
        for photo in photos:
            spans += [TileSpan(tile, self.layout, self._encode) for tile in self.layout.tiles(photo, edge)]
        rows = iter(flatten(spans))
        return [next(rows) if token == self.layout.row_token else token for token in tokens]


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    """The photos come before the text. They are read now, so a chat keeps them whatever becomes of their files."""
    if not isinstance(images, list | tuple):
        raise InputError(f"images is a {type(images).__name__}.", "give a list, even of one photo")
    if not images:
        return {"role": "user", "content": text}
    photos = [{"type": "image", "image": open_image(item)} for item in images]
    return {"role": "user", "content": [*photos, {"type": "text", "text": text}]}


def with_plain_content(message: Mapping[str, Any], opened: list[Image.Image]) -> Mapping[str, Any]:
    """A message whose content may be a list of parts. It becomes a text, or texts and open photos if it has any.
    Those are added to the photos that the prompt has `opened`."""
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return message
    parts = []
    for part in map(_part, content):
        parts.append(part)
        if isinstance(part, Image.Image):
            opened.append(part)
        if sum(photo.width * photo.height for photo in opened) > MAX_PIXELS:
            raise InputError(f"the photos have over {MAX_PIXELS:,} pixels in all.", "give fewer, or scale them down")
    if all(isinstance(part, str) for part in parts):
        return {**message, "content": "".join(map(str, parts))}
    if message.get("role") != "user":
        raise InputError("a message that is not the user's has a photo.", 'move it to one whose "role" is "user"')
    return {**message, "content": parts}


def count_photos(messages: object) -> int:
    """How many parts are no text, in messages that have not been checked. Nothing is opened."""
    count = 0
    for message in messages if isinstance(messages, list | tuple) else ():
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            types = [part.get("type") for part in message["content"] if isinstance(part, Mapping)]
            count += types.count("image") + types.count("image_url")
    return count


def without_photos(messages: Messages) -> tuple[Messages, list[Image.Image]]:
    """The messages as a template takes them, and their photos in order."""
    photos = []
    for_template = []
    for message in messages:
        if isinstance(message["content"], str):
            for_template.append(message)
            continue
        parts = []
        for part in message["content"]:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
            else:
                parts.append({"type": "image"})
                photos.append(part)
        for_template.append({**message, "content": parts})
    return for_template, photos


def open_image(item: object) -> Image.Image:
    """A transparent photo is taken as a viewer shows it."""
    return as_photo(item, Preprocessing(transparency="on_white"))


def _part(part: object) -> str | Image.Image:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": item}:
            return open_image(item)
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return open_image(_bytes_of(url))
    raise InputError(
        "a part of a message is neither a text nor a photo.",
        'give {"type": "text", "text": ...} or {"type": "image", "image": ...}',
    )


def _bytes_of(url: str) -> bytes:
    """Whoever sends a message must not make this machine read its own files, or call another."""
    start = _DATA_URL.match(url)
    as_data = 'send the photo itself, as "data:image/jpeg;base64,..."'
    if not start:
        raise InputError("Inlay fetches no photo from a URL.", as_data)
    try:
        return base64.b64decode(url[start.end() :])
    except ValueError:
        raise InputError("a photo's URL is not valid base64.", as_data) from None
