"""Read the preprocessing that a vision model states, in the form of `transformers` or of `timm`."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.preprocessing import Filter, Pixels, Preprocessing

SET_IMAGES = "describe it under [images] in a --recipe, and give the size with --shape"
_CONVNEXT_STRETCHES_FROM = 384


class StatedImages(BaseModel):
    how: Preprocessing
    size: tuple[Pixels, Pixels]  # height and width
    keeps_aspect: bool = False  # The library gives each photo a size of its own, which an NPU cannot take.

    def at(self, size: tuple[int, int]) -> Preprocessing:
        """For an input of another size, of which the crop keeps the same share."""
        resize_to = self.how.resize_to
        if isinstance(resize_to, tuple):
            resize_to = resize_to[0] * size[0] // self.size[0], resize_to[1] * size[1] // self.size[1]
        elif resize_to:
            resize_to = resize_to * max(size) // max(self.size)
        return self.how.model_copy(update={"resize_to": resize_to})


def from_transformers(settings: Mapping[str, Any], where: str) -> StatedImages:
    given = {key: value for key, value in settings.items() if value is not None}
    try:
        geometry, size, keeps_aspect = _geometry(given)
        normalizes = given.get("do_normalize", False)  # A processor that does not may still list a mean.
        how = {
            **geometry,
            "filter": get_args(Filter)[int(given.get("resample", 2))],
            "channels": "bgr" if given.get("do_flip_channel_order", given.get("do_flip_channels")) else "rgb",
            "scale": given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1,
            "mean": _per_channel(given["image_mean"]) if normalizes else 0,
            "std": _per_channel(given["image_std"]) if normalizes else 1,
        }
        return StatedImages.model_validate({"how": how, "size": size, "keeps_aspect": keeps_aspect})
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise _unreadable(where, error) from None


def from_timm(settings: Mapping[str, Any], where: str) -> StatedImages:
    try:
        _, height, width = settings["input_size"]
        larger = [int(each / (settings.get("crop_pct") or 0.875)) for each in (height, width)]
        mode = settings.get("crop_mode") or "center"
        if mode not in ("center", "squash"):
            raise ValueError(f'its crop mode is "{mode}"')
        how = {
            "resize_to": larger if mode == "squash" or height != width else larger[0],
            "odd_margin": "round",
            "filter": settings.get("interpolation", "bilinear"),
            "mean": _per_channel(settings["mean"]),
            "std": _per_channel(settings["std"]),
        }
        return StatedImages.model_validate({"how": how, "size": (height, width)})
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise _unreadable(where, error) from None


def _geometry(given: Mapping[str, Any]) -> tuple[dict[str, Any], Any, bool]:
    """How the photo is resized, to which height and width, and whether the library would keep its aspect."""
    size = _sides(given["size"])
    crops = given.get("do_center_crop", False) and "crop_size" in given
    if "crop_pct" in given and not crops and isinstance(size, int) and size < _CONVNEXT_STRETCHES_FROM:
        return {"resize_to": int(size / given["crop_pct"])}, (size, size), False
    if crops:
        crop = _sides(given["crop_size"])
        share = given.get("crop_pct", 1)
        larger = int(size / share) if isinstance(size, int) else [int(each / share) for each in size]
        return {"resize_to": larger}, (crop, crop) if isinstance(crop, int) else crop, False
    if not isinstance(size, int):
        return {"resize": "stretch"}, size, False
    is_shorter_side = isinstance(given["size"], Mapping) or "max_size" in given
    return {"resize": "stretch"}, (size, size), is_shorter_side and "crop_pct" not in given


def _sides(size: Any) -> Any:
    """One side, or the height and the width."""
    if not isinstance(size, Mapping):
        return size
    return size.get("shortest_edge") or (size["height"], size["width"])


def _per_channel(numbers: Any) -> Any:
    return numbers[0] if isinstance(numbers, list | tuple) and len(numbers) == 1 else numbers


def _unreadable(where: str, error: Exception) -> InputError:
    why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
    why = describe_invalid(error) if isinstance(error, ValidationError) else why
    return InputError(f"Inlay cannot follow the image preprocessing of {where}: {why}.", SET_IMAGES)
