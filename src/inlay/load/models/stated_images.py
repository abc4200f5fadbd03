"""What a published vision model says of its photos."""

from pydantic import BaseModel, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.media.library_size import LibrarySize, Size
from inlay.load.media.preprocessing import Preprocessing

SET_IMAGES = "describe it under [images] in a --recipe, and give --shape unless an ONNX file fixes the size"
USUAL_PHOTO = (1200, 1600)  # Most cameras give 4:3.
# The libraries convert a photo with Pillow, which clips deeper values to 8 bits and does not scale them.
PILLOWS_WHITE = 255


class StatedImages(BaseModel):
    # This holds for an input of the size that the library gives the photo.
    how: Preprocessing
    sizes: LibrarySize
    finds_boxes: bool = False

    @property
    def size(self) -> Size:
        """The input's height and width where no photo is known."""
        return self.sizes.of(USUAL_PHOTO)

    def at(self, size: Size) -> Preprocessing:
        """The preprocessing for an input of this size, whatever the photo's. A crop keeps its share of the photo."""
        if self.sizes.keeps_aspect and self.finds_boxes:
            # A detector loses fewer boxes between black borders than when the photo is stretched. Borders of
            # the mean colour lose more than either.
            return self.how.model_copy(update={"resize": "pad", "fill": 0, "library_size": self.sizes})
        if self.sizes.keeps_aspect:
            return self.how.model_copy(update={"library_size": self.sizes})
        if size == self.size:
            return self.how
        resize_to = self.how.resize_to
        if isinstance(resize_to, tuple):
            height = max(resize_to[0] * size[0] // self.size[0], 1)
            width = max(resize_to[1] * size[1] // self.size[1], 1)
            resize_to = (height, width)
        elif resize_to:
            resize_to = max(resize_to * max(size) // max(self.size), 1)
        return self.how.model_copy(update={"resize_to": resize_to, "library_size": self.sizes})


def cannot_follow(where: str, error: ValueError) -> InputError:
    if isinstance(error, ValidationError):
        why = describe_invalid(error)
    else:
        why = str(error)
    return InputError(f"Inlay cannot follow the image preprocessing of {where}: {why}.", SET_IMAGES)
