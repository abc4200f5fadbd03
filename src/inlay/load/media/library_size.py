"""The size to which a model's own library resizes a photo, which an NPU's one size may differ from."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

LONGEST_SIDE = 2**14
Pixels = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
# A size is a height and a width.
Size = tuple[int, int]


class LibrarySize(BaseModel):
    """A rule from a photo's size to the input's. All but "fixed" keep the photo's aspect.

    - "fixed": `sides` are the height and the width.
    - "shorter_side": the shorter side becomes the first of `sides`, unless the longer would then pass the second.
    - "within": the photo just fits into a height and a width.
    - "least_change": it gets the height or the width, whichever changes its scale less.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    rule: Literal["fixed", "shorter_side", "within", "least_change"]
    sides: tuple[Pixels, Pixels]
    # Both sides are then rounded to a multiple of this.
    multiple: Pixels = 1
    rounding: Literal["down", "nearest", "up"] = "nearest"

    @property
    def keeps_aspect(self) -> bool:
        return self.rule != "fixed"

    def of(self, photo: Size) -> Size:
        height, width = self._unrounded(photo)
        return self._rounded(height), self._rounded(width)

    def _unrounded(self, photo: Size) -> tuple[float, float]:
        if self.rule == "fixed":
            return self.sides
        if self.rule == "shorter_side":
            return self._by_shorter_side(photo)
        height, width = photo
        zooms = self.sides[0] / height, self.sides[1] / width
        if self.rule == "within":
            return int(height * min(zooms)), int(width * min(zooms))
        zoom = min(zooms, key=lambda zoom: abs(1 - zoom))
        return zoom * height, zoom * width

    def _by_shorter_side(self, photo: Size) -> Size:
        shorter, longer = sorted(photo)
        wanted: float = self.sides[0]
        if longer / shorter * wanted > self.sides[1]:
            wanted = self.sides[1] * shorter / longer
        if round(wanted) == shorter:
            return photo
        new_shorter = round(wanted)
        new_longer = int(wanted * longer / shorter)
        if photo[0] <= photo[1]:
            return new_shorter, new_longer
        return new_longer, new_shorter

    def _rounded(self, side: float) -> int:
        if self.rounding == "down":
            count = math.floor(side / self.multiple)
        elif self.rounding == "up":
            count = math.ceil(side / self.multiple)
        else:
            count = round(side / self.multiple)
        return max(count, 1) * self.multiple
