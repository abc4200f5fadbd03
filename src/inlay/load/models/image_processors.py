"""Read the config of an image processor of `transformers`. Each key is followed, known to be harmless, or refused."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from inlay.load.media.library_size import LONGEST_SIDE, LibrarySize, Pixels, Size
from inlay.load.media.preprocessing import Filter, Preprocessing
from inlay.load.models.processor_classes import (
    BILINEAR,
    CLASSES,
    HARMLESS,
    HARMLESS_PREFIXES,
    MODEL_TYPES,
    NEUTRAL,
    ProcessorClass,
)
from inlay.load.models.stated_images import PILLOWS_WHITE, StatedImages, cannot_follow
from inlay.load.models.timm_config import from_timm

_CONVNEXT_STRETCHES_FROM = 384
_LEVIT_ZOOM = 256 / 224
_YOLOS_PATCH = 16
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_GivenSize = Pixels | tuple[Pixels, Pixels] | dict[str, Pixels | None] | None


class _Settings(BaseModel):
    """The settings that some class reads. One that is null is off, and so is one that this class does not read."""

    model_config = ConfigDict(extra="forbid")

    do_convert_rgb: bool | None = None
    do_resize: bool | None = None
    size: _GivenSize = None
    max_size: Pixels | None = None
    default_to_square: bool | None = None
    resample: Annotated[int, Field(ge=0, lt=len(get_args(Filter)))] | None = None
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] | None = None
    keep_aspect_ratio: bool | None = None
    ensure_multiple_of: Pixels | None = None
    size_divisor: Annotated[int, Field(ge=0, le=LONGEST_SIDE)] | None = None
    do_center_crop: bool | None = None
    crop_size: _GivenSize = None
    do_pad: bool | None = None
    pad_size: _GivenSize = None
    do_rescale: bool | None = None
    rescale_factor: _Positive | None = None
    rescale_offset: bool | None = None
    do_normalize: bool | None = None
    image_mean: FiniteFloat | list[FiniteFloat] | None = None
    image_std: _Positive | list[_Positive] | None = None
    include_top: bool | None = None
    do_flip_channel_order: bool | None = None


def stated_images(config: Mapping[str, Any], processor: Mapping[str, Any], where: str) -> StatedImages:
    """What a model of either library states, in its config.json and in its image processor's config."""
    if "architecture" in config and "pretrained_cfg" in config:
        return from_timm(config["pretrained_cfg"], where)
    if not (processor.get("image_processor_type") or processor.get("feature_extractor_type")):
        processor = {**processor, "image_processor_type": config.get("image_processor_type")}
    return from_transformers(processor, where, config.get("model_type"))


def from_transformers(config: Mapping[str, Any], where: str, model_type: object = None) -> StatedImages:
    """`model_type` is that of the model's config.json, which gives the class of a processor that names none."""
    try:
        kind = processor_class(config, model_type)
        if kind is None:
            raise ValueError(_why_unknown(config))
        settings = _settings(config, kind)
        fitting, sizes = _geometry(settings, kind)
        _refuse_padding(settings, sizes)
        values = _values(settings)
        if settings.do_flip_channel_order:
            values["channels"] = "bgr"
        else:
            values["channels"] = "rgb"
        # A processor that does not convert takes no transparent photo, and `load_image` drops the alpha for it.
        if settings.do_convert_rgb:
            values["transparency"] = "on_white"
        else:
            values["transparency"] = "ignore"
        how = Preprocessing(
            **fitting,
            **values,
            filter=_filter(settings, kind),
            antialias=kind.antialias,
            white=PILLOWS_WHITE,
        )
    except ValueError as error:
        raise cannot_follow(where, error) from None
    return StatedImages(how=how, sizes=sizes, finds_boxes=kind.boxes is not None)


def processor_class(config: Mapping[str, Any], model_type: object = None) -> ProcessorClass | None:
    """The processor's class. It is None if Inlay does not have it, or if it is the repository's own code."""
    if _has_own_code(config):
        return None
    name = config.get("image_processor_type") or config.get("feature_extractor_type")
    if name:
        name = str(name).removesuffix("Fast").removesuffix("Pil")
        return CLASSES.get(name.removesuffix("ImageProcessor").removesuffix("FeatureExtractor"))
    for name, model_types in MODEL_TYPES.items():
        if model_type in model_types:
            return CLASSES[name]
    return None


def _has_own_code(config: Mapping[str, Any]) -> bool:
    classes = config.get("auto_map")
    return isinstance(classes, Mapping) and ("AutoImageProcessor" in classes or "AutoFeatureExtractor" in classes)


def _why_unknown(config: Mapping[str, Any]) -> str:
    if _has_own_code(config):
        return 'its "auto_map" names code from the repository, and Inlay runs none'
    for key in ("image_processor_type", "feature_extractor_type"):
        if config.get(key):
            why = f'its "{key}" is {str(config[key])[:80]}, whose steps Inlay does not have'
            unusual_steps = []
            for name, value in config.items():
                if name.startswith("do_") and value is True and name not in CLASSES["ViT"].defaults:
                    unusual_steps.append(json.dumps(name))
            if unusual_steps:
                why += f" ({', '.join(unusual_steps)})"
            return why
    return 'it has no "image_processor_type", which decides what its settings mean'


def _settings(config: Mapping[str, Any], kind: ProcessorClass) -> _Settings:
    for key, value in config.items():
        if key in _Settings.model_fields or key in HARMLESS or key.startswith(HARMLESS_PREFIXES):
            continue
        if key in NEUTRAL:
            if bool(value) != NEUTRAL[key]:
                raise ValueError(f'"{key}" is {json.dumps(value)}')
        elif value is not None:
            raise ValueError(f"{json.dumps(key)} is not a setting that Inlay knows")
    if "max_size" in kind.defaults and "max_size" in config and "size" not in config:
        raise ValueError('it has "max_size" and no "size"')
    with_defaults = {key: config.get(key, default) for key, default in kind.defaults.items()}
    return _Settings.model_validate(with_defaults)


def _geometry(settings: _Settings, kind: ProcessorClass) -> tuple[dict[str, Any], LibrarySize]:
    """How a photo is fitted to the input, and the size that the library gives that."""
    if not settings.do_resize:
        raise ValueError('"do_resize" is off, and an NPU takes one size')
    sizes = _given_size(settings)
    crop = None
    if settings.do_center_crop:
        crop = _height_and_width("crop_size", settings.crop_size)

    if kind.geometry == "perceiver" and crop:
        if sizes.keeps_aspect:
            raise ValueError('"size" has no height and width')
        share = (sizes.sides[0] / crop[0], sizes.sides[1] / crop[1])
        return {"resize": "stretch", "crop_first": share}, sizes
    if kind.geometry == "convnext":
        sizes, crop = _as_convnext(settings, sizes, crop)
    else:
        sizes = _as_class_resizes(settings, kind, sizes)

    if crop and not kind.has_pillow_code and max(crop) > min(sizes.sides):
        raise ValueError('"crop_size" is larger than "size"')
    if crop is None and sizes.keeps_aspect:
        return {"resize": "stretch"}, sizes
    if crop is None:
        return {"resize": "stretch"}, LibrarySize(rule="fixed", sides=sizes.of(sizes.sides))
    if not sizes.keeps_aspect:
        return {"resize_to": sizes.of(sizes.sides)}, LibrarySize(rule="fixed", sides=crop)
    if sizes == _shorter_side(sizes.sides[0]):
        return {"resize_to": sizes.sides[0]}, LibrarySize(rule="fixed", sides=crop)
    raise ValueError('"do_center_crop" follows a "size" that is neither fixed nor only a shorter side')


def _given_size(settings: _Settings) -> LibrarySize:
    size = settings.size
    if isinstance(size, int) and not settings.default_to_square:
        return LibrarySize(rule="shorter_side", sides=(size, settings.max_size or LONGEST_SIDE))
    if isinstance(size, dict):
        sides = {key: side for key, side in size.items() if side is not None}
        if set(sides) in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
            longest = sides.get("longest_edge", LONGEST_SIDE)
            return LibrarySize(rule="shorter_side", sides=(sides["shortest_edge"], longest))
        if set(sides) == {"max_height", "max_width"}:
            return LibrarySize(rule="within", sides=(sides["max_height"], sides["max_width"]))
    return LibrarySize(rule="fixed", sides=_height_and_width("size", size))


def _height_and_width(key: str, size: _GivenSize) -> Size:
    if isinstance(size, int):
        return size, size
    if isinstance(size, tuple):
        return size
    sides = {name: side for name, side in (size or {}).items() if side is not None}
    if set(sides) != {"height", "width"}:
        raise ValueError(f'"{key}" is {json.dumps(size)[:80]}')
    return sides["height"], sides["width"]


def _shorter_side(side: float) -> LibrarySize:
    return LibrarySize(rule="shorter_side", sides=(int(side), LONGEST_SIDE))


def _as_class_resizes(settings: _Settings, kind: ProcessorClass, sizes: LibrarySize) -> LibrarySize:
    """The size to which the class really resizes, given the one in its config."""
    first, second = sizes.sides
    if kind.geometry == "levit" and sizes.rule == "shorter_side":
        return _shorter_side(_LEVIT_ZOOM * first)
    if kind.geometry == "poolformer" and settings.crop_pct:
        if sizes.rule == "shorter_side" or first == second:
            return _shorter_side(first / settings.crop_pct)
        return LibrarySize(rule="fixed", sides=(int(first / settings.crop_pct), int(second / settings.crop_pct)))
    if kind.geometry == "dpt" and sizes.rule == "fixed":
        rule = "fixed"
        if settings.keep_aspect_ratio:
            rule = "least_change"
        return sizes.model_copy(update={"rule": rule, "multiple": settings.ensure_multiple_of or 1})
    if kind.geometry == "yolos" and sizes.rule == "shorter_side":
        return sizes.model_copy(update={"multiple": _YOLOS_PATCH, "rounding": "down"})
    if kind.geometry == "textnet" and sizes.rule == "shorter_side":
        sizes = _shorter_side(first)
    if kind.geometry in ("maskformer", "textnet") and settings.size_divisor:
        return sizes.model_copy(update={"multiple": settings.size_divisor, "rounding": "up"})
    return sizes


def _as_convnext(settings: _Settings, sizes: LibrarySize, crop: Size | None) -> tuple[LibrarySize, Size | None]:
    """A large size is stretched to a square. A smaller one is cropped from a photo that is larger by `crop_pct`."""
    side = sizes.sides[0]
    if sizes.rule != "shorter_side":
        raise ValueError('"size" has no "shortest_edge"')
    if side >= _CONVNEXT_STRETCHES_FROM:
        return LibrarySize(rule="fixed", sides=(side, side)), crop
    if settings.crop_pct is None:
        raise ValueError('"crop_pct" is null')
    if crop not in (None, (side, side)):
        raise ValueError('"do_center_crop" crops a second time')
    return _shorter_side(side / settings.crop_pct), (side, side)


def _refuse_padding(settings: _Settings, sizes: LibrarySize) -> None:
    """The library tells the model where it has padded, by a mask that the graph does not take."""
    if settings.pad_size and (sizes.keeps_aspect or _height_and_width("pad_size", settings.pad_size) != sizes.sides):
        raise ValueError('it pads to a "pad_size"')
    if settings.do_pad and settings.size_divisor:
        divisor = settings.size_divisor
        units = list(sizes.sides)
        if sizes.keeps_aspect:
            units = [sizes.multiple]
        if any(unit % divisor for unit in units):
            raise ValueError('it pads to a multiple of "size_divisor"')


def _filter(settings: _Settings, kind: ProcessorClass) -> Filter:
    if settings.resample is None or (not kind.has_pillow_code and settings.resample != BILINEAR):
        raise ValueError(f'"resample" is {json.dumps(settings.resample)}')
    name: Filter = get_args(Filter)[settings.resample]
    return name


def _values(settings: _Settings) -> dict[str, Any]:
    """The scale, mean and deviation that do in one step what the library does in up to four."""
    scale = 1.0
    mean = np.zeros(1)
    std = np.ones(1)
    if settings.do_rescale:
        if settings.rescale_factor is None:
            raise ValueError('"rescale_factor" is null')
        scale = settings.rescale_factor
        if settings.rescale_offset:
            mean = mean + 1
    if settings.do_normalize:
        mean = mean + _per_channel("image_mean", settings.image_mean)
        std = std * _per_channel("image_std", settings.image_std)
    if settings.include_top:  # EfficientNet then divides by the deviation once more.
        std = std * _per_channel("image_std", settings.image_std)
    return {"scale": scale, "mean": mean.squeeze().tolist(), "std": std.squeeze().tolist()}


def _per_channel(key: str, numbers: float | list[float] | None) -> float | list[float]:
    if numbers is None or np.size(numbers) not in (1, 3):
        raise ValueError(f'"{key}" is {json.dumps(numbers)[:80]}, where one number or three are needed')
    return numbers
