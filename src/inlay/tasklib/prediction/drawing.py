"""Draw an answer on its photo: boxes with their masks and keypoints, segments, or a label."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from inlay.tasklib.prediction.masks import decoded

_MASK_OPACITY = 110
_LEAST_KEYPOINT_SCORE = 0.5
_LONGEST_LABEL = 40
_MOST_IN_A_LEGEND = 8

_Colour = tuple[int, int, int]


def drawn(photo: Image.Image, answer: Mapping[str, Any], longest_side: int | None = None) -> Image.Image:
    """A copy of the photo with the answer on it. It is shrunk first, so that the text stays legible."""
    picture = photo.copy()
    if longest_side:
        picture.thumbnail((longest_side, longest_side))
    pen = _Pen(picture, picture.width / photo.width)
    if "boxes" in answer:
        # The best box comes last, and lies on top.
        for box in reversed(answer["boxes"]):
            pen.box(box)
    elif "segments" in answer:
        pen.segments(answer["segments"])
    elif "label" in answer:
        pen.tag(answer["label"], f"{answer['score']:.2f}", 0, 0)
    return picture


def _colour_of(label: str) -> _Colour:
    """A label has the same colour in every picture, and white text can be read on it."""
    hue = zlib.crc32(label.encode(errors="replace")) / 2**32
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.9, 0.75)
    return round(255 * red), round(255 * green), round(255 * blue)


class _Pen:
    def __init__(self, picture: Image.Image, zoom: float) -> None:
        self._picture = picture
        self._zoom = zoom
        self._draw = ImageDraw.Draw(picture, "RGBA")
        self._line = max(round(max(picture.size) / 300), 2)
        self._text_height = 6 * self._line
        self._font = ImageFont.load_default(self._text_height)

    def box(self, box: Mapping[str, Any]) -> None:
        colour = _colour_of(box["label"])
        if "mask" in box:
            self._draw.polygon([self._placed(point) for point in box["mask"]], (*colour, _MASK_OPACITY))
        (left, top), (right, bottom) = self._placed(box["box"][:2]), self._placed(box["box"][2:])
        self._draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=self._line)
        for *point, score in box.get("keypoints", ()):
            if score >= _LEAST_KEYPOINT_SCORE:
                self._draw.circle(self._placed(point), 1.5 * self._line, "white", colour)
        self.tag(box["label"], f"{box['score']:.2f}", left, top - self._text_height - 2 * self._line)

    def segments(self, segments: Sequence[Mapping[str, Any]]) -> None:
        for segment in segments:
            opacities = Image.fromarray(decoded(segment["mask"]).astype("uint8") * _MASK_OPACITY)
            self._picture.paste(_colour_of(segment["label"]), mask=opacities.resize(self._picture.size))
        for row, segment in enumerate(segments[:_MOST_IN_A_LEGEND]):
            self.tag(segment["label"], f"{segment['share']:.0%}", 0, row * (self._text_height + 2 * self._line))

    def tag(self, label: str, number: str, left: float, top: float) -> None:
        """Write a label and its number, inside the picture."""
        text = f"{' '.join(label.split())[:_LONGEST_LABEL]} {number}"
        width = self._draw.textlength(text, self._font) + 2 * self._line
        left = max(min(left, self._picture.width - width), 0)
        top = max(top, 0)
        self._draw.rectangle((left, top, left + width, top + self._text_height + 2 * self._line), _colour_of(label))
        self._draw.text((left + self._line, top), text, "white", self._font)

    def _placed(self, point: Sequence[float]) -> tuple[float, float]:
        x, y = point
        return x * self._zoom, y * self._zoom
