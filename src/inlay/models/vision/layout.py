"""How a photo is cut into tiles for the encoder, and how their rows stand in a prompt. A bundle records this."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from inlay.graph.arrays import Floats

ENCODER = "photo_encoder"
PIXELS = "pixels"
ROWS = "photo_rows"
# The library makes no side longer than this, whatever its settings say.
LONGEST_EDGE = 4096

_PerColour = tuple[float, float, float]


class Markup(BaseModel):
    """The texts have "{rows}" where a tile's rows go, and "{row}" and "{column}" for its place, counted from 1."""

    model_config = ConfigDict(frozen=True)

    # The chat template writes this token for a photo, and the texts take its place.
    marker: str
    whole: str
    tile: str = ""
    after_a_row: str = ""
    after_the_tiles: str = ""


class Grid(NamedTuple):
    """The tiles of a photo. The whole photo comes after them, as one more. With 1 by 1 there is only that."""

    rows: int
    columns: int

    @property
    def tiles(self) -> int:
        if self == (1, 1):
            return 1
        return self.rows * self.columns + 1


class PhotoLayout(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    tile_size: int = Field(ge=1, le=LONGEST_EDGE)
    rows_per_tile: PositiveInt
    # A photo is first scaled to have this longest edge, if there is one. Without `is_tiled` it is then one tile.
    longest_edge: int | None = Field(ge=1, le=LONGEST_EDGE)
    is_tiled: bool
    resample: Image.Resampling
    # A level of 0 to 255 becomes level * gain + offset.
    gains: _PerColour
    offsets: _PerColour
    markup: Markup
    # This token stands for each row.
    row_token: NonNegativeInt
    # If this is set, a tile's rows attend to the later ones too, so one prefill window must hold them all.
    attends_both_ways: bool = False

    def edges(self) -> list[int | None]:
        """The longest edges that a photo may be given: the model's own, and then those of fewer and fewer tiles."""
        if self.longest_edge is None or not self.is_tiled:
            return [self.longest_edge]
        across = math.ceil(self.longest_edge / self.tile_size)
        return [self.longest_edge, *(count * self.tile_size for count in range(across - 1, 0, -1))]

    def grid(self, size: tuple[int, int], edge: int | None) -> Grid:
        """`size` is the photo's width and height."""
        if not self.is_tiled:
            return Grid(1, 1)
        width, height = _scaled(size, edge)
        aspect = width / height
        # The longer side is rounded up to whole tiles, and the other follows it before it is rounded up too.
        if width >= height:
            columns = math.ceil(width / self.tile_size)
            return Grid(max(math.ceil(int(columns * self.tile_size / aspect) / self.tile_size), 1), columns)
        rows = math.ceil(height / self.tile_size)
        return Grid(rows, max(math.ceil(int(rows * self.tile_size * aspect) / self.tile_size), 1))

    def tiles(self, photo: Image.Image, edge: int | None) -> list[Image.Image]:
        side = self.tile_size
        grid = self.grid(photo.size, edge)
        photo = photo.resize(_scaled(photo.size, edge), self.resample)
        photo = photo.resize((grid.columns * side, grid.rows * side), self.resample)
        if grid.tiles == 1:
            return [photo]
        tiles = []
        for top in range(0, photo.height, side):
            for left in range(0, photo.width, side):
                tiles.append(photo.crop((left, top, left + side, top + side)))
        return [*tiles, photo.resize((side, side), self.resample)]

    def pixels(self, tile: Image.Image) -> Floats:
        """The encoder's input, [1, 3, height, width]."""
        values = np.asarray(tile) * np.array(self.gains) + np.array(self.offsets)
        return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)

    def text(self, grid: Grid, row_text: str) -> str:
        """What stands for a photo in a prompt. `row_text` is how the `row_token` is spelled."""
        markup = self.markup
        rows = row_text * self.rows_per_tile
        text = ""
        if grid.tiles > 1:
            for row in range(1, grid.rows + 1):
                for column in range(1, grid.columns + 1):
                    place = markup.tile.replace("{row}", str(row)).replace("{column}", str(column))
                    text += place.replace("{rows}", rows)
                text += markup.after_a_row
            text += markup.after_the_tiles
        return text + markup.whole.replace("{rows}", rows)


def _scaled(size: tuple[int, int], edge: int | None) -> tuple[int, int]:
    """The size with this longest edge. The other is rounded down, and then up to an even number."""
    if edge is None:
        return size
    width, height = size
    aspect = width / height
    if width >= height:
        height = int(edge / aspect)
        return edge, max(height + height % 2, 1)
    width = int(edge * aspect)
    return max(width + width % 2, 1), edge
