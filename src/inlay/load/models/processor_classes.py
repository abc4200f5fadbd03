"""The image processors of `transformers` that Inlay follows: the settings that each reads, and their defaults.

A folder with an ONNX file is built without `transformers`, so these cannot be asked of it.
`tests/load/models/test_image_processors.py` holds every entry to the library.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

# These are Pillow's numbers for its filters.
BILINEAR = 2
BICUBIC = 3
Geometry = Literal["plain", "convnext", "levit", "poolformer", "perceiver", "dpt", "yolos", "maskformer", "textnet"]
# A detector scores its boxes by a softmax whose last class is "no object", or else by a sigmoid. It then keeps at most
# 100 boxes, or at most as many as it has queries.
BoxScoring = Literal["softmax", "best 100", "best of queries"]


@dataclass(frozen=True)
class ProcessorClass:
    # Every setting that can change its pixels is here. The class ignores those of other classes.
    defaults: Mapping[str, Any]
    geometry: Geometry = "plain"
    # Otherwise it resizes with torchvision, which is within a level of Pillow for the bilinear filter and no other.
    has_pillow_code: bool = True
    antialias: bool = True
    boxes: BoxScoring | None = None

    def but(self, **defaults: Any) -> ProcessorClass:
        return replace(self, defaults={**self.defaults, **defaults})

    def without(self, *settings: str) -> ProcessorClass:
        return replace(self, defaults={key: value for key, value in self.defaults.items() if key not in settings})


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _shorter(side: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": side}, "default_to_square": False}


def _cropped(side: int) -> dict[str, Any]:
    return {"do_center_crop": True, "crop_size": _square(side)}


IMAGENET: dict[str, Any] = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
OPENAI: dict[str, Any] = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}

_VIT = ProcessorClass(
    {
        "do_convert_rgb": False,
        "do_resize": True,
        "size": _square(224),
        "default_to_square": True,
        "resample": BILINEAR,
        "do_center_crop": False,
        "crop_size": None,
        "pad_size": None,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": (0.5, 0.5, 0.5),
        "image_std": (0.5, 0.5, 0.5),
    }
)
_BICUBIC = _VIT.but(resample=BICUBIC)
_UNCROPPED = _VIT.without("do_center_crop", "crop_size")
_CLIP = _BICUBIC.but(**_shorter(224), **_cropped(224), **OPENAI, do_convert_rgb=True)
_MOBILENET = _VIT.but(**_shorter(256), **_cropped(224))
_LEVIT = _BICUBIC.but(**_shorter(224), **_cropped(224), **IMAGENET)
_DETR = _UNCROPPED.but(size={"shortest_edge": 800, "longest_edge": 1333}, max_size=1333, **IMAGENET).without(
    "default_to_square"
)
_DPT = replace(_UNCROPPED, geometry="dpt").but(
    resample=BICUBIC, size=_square(384), keep_aspect_ratio=False, ensure_multiple_of=1, do_pad=False, size_divisor=None
)
_MASKFORMER = replace(_DETR, geometry="maskformer").but(size_divisor=32)
_TORCHVISION = replace(_VIT, has_pillow_code=False)
_TIPS = _TORCHVISION.but(size=_square(448), do_normalize=False, image_mean=None, image_std=None, do_convert_rgb=True)

# The keys are the classes' names, less "ImageProcessor".
CLASSES: dict[str, ProcessorClass] = {
    "Beit": _BICUBIC.but(crop_size=_square(224)),
    "Bit": _CLIP,
    "Blip": _BICUBIC.but(size=_square(384), **OPENAI, do_convert_rgb=True),
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": replace(_DETR, boxes="best 100"),
    "ConvNext": replace(_BICUBIC, geometry="convnext").but(**_shorter(384), crop_pct=224 / 256),
    "DeformableDetr": replace(_DETR, boxes="best 100"),
    "DeiT": _BICUBIC.but(size=_square(256), **_cropped(224)),
    "DepthPro": replace(_UNCROPPED, has_pillow_code=False, antialias=False).but(size=_square(1536)),
    "Detr": replace(_DETR, boxes="softmax"),
    "DINOv3ViT": _TORCHVISION.but(**IMAGENET),
    "DPT": _DPT,
    "EfficientNet": _BICUBIC.but(size=_square(346), crop_size=_square(289), rescale_offset=False, include_top=True),
    "Flava": _BICUBIC.but(**_cropped(224), **OPENAI),
    "GroundingDino": _DETR,
    "Levit": replace(_LEVIT, geometry="levit"),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _BICUBIC.but(**_shorter(224), **_cropped(256), do_flip_channel_order=True).without(
        "do_normalize", "image_mean", "image_std"
    ),
    "OwlViT": _BICUBIC.but(size=_square(768), crop_size=_square(768), **OPENAI, do_convert_rgb=True),
    "Perceiver": replace(_BICUBIC, geometry="perceiver").but(**_cropped(256), **IMAGENET),
    "PoolFormer": replace(_LEVIT, geometry="poolformer").but(crop_pct=0.9),
    "PromptDepthAnything": _DPT,
    "Pvt": _BICUBIC.but(**IMAGENET),
    "RfDetr": replace(_DETR, has_pillow_code=False, antialias=False, boxes="best of queries"),
    "RTDetr": replace(_UNCROPPED, boxes="best of queries").but(
        size=_square(640), default_to_square=False, do_normalize=False, **IMAGENET
    ),
    "Sam2": _TORCHVISION.but(size=_square(1024), **IMAGENET, do_convert_rgb=True),
    "Sam3": _TORCHVISION.but(size=_square(1008), do_convert_rgb=True),
    "Segformer": _UNCROPPED.but(size=_square(512), **IMAGENET),
    "Siglip": _BICUBIC.but(default_to_square=False, do_convert_rgb=True),
    "TextNet": replace(_VIT, geometry="textnet").but(
        **_shorter(640), crop_size=_square(224), size_divisor=32, **IMAGENET, do_convert_rgb=True
    ),
    "Tipsv2": _TIPS,
    "Tipsv2Dpt": _TIPS,
    "ViT": _VIT,
    "Yolos": replace(_DETR, geometry="yolos", boxes="softmax"),
}

# These `model_type`s get each class where the processor's config names none.
MODEL_TYPES = {
    "Beit": ("beit", "data2vec-vision"),
    "Bit": ("bit", "dinov2", "focalnet", "hiera"),
    "Blip": ("blip", "blip-2"),
    "ChineseCLIP": ("chinese_clip",),
    "CLIP": ("clip", "aimv2", "aimv2_vision_model", "altclip", "groupvit", "metaclip_2", "mlcd"),
    "ConditionalDetr": ("conditional_detr",),
    "ConvNext": ("convnext", "convnextv2", "cvt", "regnet", "resnet"),
    "DeformableDetr": ("deformable_detr", "lw_detr"),
    "DeiT": ("deit",),
    "Detr": ("detr", "table-transformer"),
    "DINOv3ViT": ("dinov3_vit",),
    "DPT": ("dpt", "depth_anything"),
    "EfficientNet": ("efficientnet", "align"),
    "Levit": ("levit",),
    "MobileNetV1": ("mobilenet_v1",),
    "MobileNetV2": ("mobilenet_v2",),
    "MobileViT": ("mobilevit", "mobilevitv2"),
    "Perceiver": ("perceiver",),
    "PoolFormer": ("poolformer",),
    "Pvt": ("pvt", "pvt_v2"),
    "RfDetr": ("rf_detr",),
    "RTDetr": ("rt_detr", "deimv2"),
    "Segformer": ("segformer", "upernet"),
    "Siglip": ("siglip",),
    "ViT": ("vit", "dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"),
    "Yolos": ("yolos",),
}

# These settings change no pixel of a single photo, in any of these classes.
HARMLESS = frozenset(
    {
        # These give names, and the form in which photos are passed.
        *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class", "auto_map"),
        *("_valid_processor_keys", "transformers_version", "data_format", "input_data_format", "return_tensors"),
        *("device", "disable_grouping", "image_seq_length", "pad_and_return_pixel_mask"),
        # These say what training does with labels, boxes and masks.
        *("do_reduce_labels", "reduce_labels", "ignore_index", "num_labels", "format", "do_convert_annotations"),
        *("return_segmentation_masks", "mask_size", "mask_pad_size", "prompt_scale_to_meter"),
        *("return_image_mask", "input_size_patches", "total_mask_patches", "return_codebook_pixels"),
        # Older releases wrote these, and the library reads them no longer.
        *("do_flip_channels", "size_divisibility"),
    }
)
HARMLESS_PREFIXES = ("codebook_", "mask_group_")  # Flava has these for its pretraining.

# The library still reads these settings of older releases. Beside each is the value at which it changes nothing.
NEUTRAL = {"use_square_size": False, "rescale": True}
