"""Read the `pretrained_cfg` of a model of `timm`. Each key is followed, known to be harmless, or refused."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from inlay.load.media.library_size import LibrarySize, Pixels
from inlay.load.media.preprocessing import Filter, Preprocessing
from inlay.load.models.stated_images import PILLOWS_WHITE, StatedImages, cannot_follow

# These change no pixel of timm's default transform.
_HARMLESS = frozenset(
    {
        # These say where the weights come from.
        *("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "architecture", "tag", "custom_load"),
        # These sizes are used only on request.
        *("test_input_size", "test_crop_pct", "test_pool_size", "min_input_size", "fixed_input_size"),
        # These describe the model's layers and classes.
        *("num_classes", "num_features", "pool_size", "first_conv", "classifier"),
        *("label_offset", "label_names", "label_descriptions", "labels"),
        *("license", "description", "origin_url", "paper_name", "paper_ids", "notes"),
    }
)
_Numbers = Annotated[list[FiniteFloat], Field(min_length=1)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_size: tuple[Literal[1, 3], Pixels, Pixels] = (3, 224, 224)
    interpolation: Filter = "bicubic"
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"
    mean: _Numbers = [0.485, 0.456, 0.406]
    std: _Numbers = [0.229, 0.224, 0.225]


def from_timm(config: object, where: str) -> StatedImages:
    try:
        if not isinstance(config, Mapping):
            raise ValueError(f'"pretrained_cfg" is {json.dumps(config)[:80]}')
        # timm gives its default for any setting that is null, empty or 0.
        given = {key: value for key, value in config.items() if value and key not in _HARMLESS}
        settings = _Settings.model_validate(given)
        how = Preprocessing(
            **_geometry(settings),
            odd_margin="round",
            filter=settings.interpolation,
            mean=_per_channel(settings.mean),
            std=_per_channel(settings.std),
            white=PILLOWS_WHITE,
        )
    except ValueError as error:
        raise cannot_follow(where, error) from None
    return StatedImages(how=how, sizes=LibrarySize(rule="fixed", sides=settings.input_size[1:]))


def label_names(config: Mapping[str, Any]) -> dict[int, str]:
    """The labels that a model's config.json lists, if it does."""
    names = config.get("label_names") or config["pretrained_cfg"].get("label_names")
    if isinstance(names, dict):
        return {int(index): str(name) for index, name in names.items() if index.isdecimal()}
    if isinstance(names, list):
        return {index: str(name) for index, name in enumerate(names)}
    return {}


def _geometry(settings: _Settings) -> dict[str, Any]:
    _, input_height, input_width = settings.input_size
    height = math.floor(input_height / settings.crop_pct)
    width = math.floor(input_width / settings.crop_pct)
    if settings.crop_mode == "squash":
        return {"resize_to": (height, width)}
    if settings.crop_mode == "border":
        fill = _per_channel([round(255 * level) for level in settings.mean])
        return {"resize": "pad", "resize_to": (height, width), "fill": fill}
    if height == width:
        return {"resize_to": height}
    return {"resize": "cover", "resize_to": (height, width)}


def _per_channel(numbers: list[Any]) -> Any:
    if len(numbers) == 1:
        return numbers[0]
    return tuple(numbers)
