"""Every stock image processor of `transformers`, and every form of timm's config, gives its pixels or is refused."""

import io
import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from inlay import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.media.images import upright_rgb
from inlay.load.models.image_processors import from_transformers, stated_images
from inlay.load.models.processor_classes import CLASSES, HARMLESS, MODEL_TYPES
from inlay.load.models.timm_config import from_timm
from tests.support import published_models as models

COMMON = {
    *("ViT", "DeiT", "Beit", "ConvNext", "CLIP", "Siglip", "Bit", "DINOv3ViT", "MobileNetV1", "MobileNetV2"),
    *("MobileViT", "EfficientNet", "Levit", "PoolFormer", "Pvt", "Segformer", "DPT", "Blip", "Perceiver"),
    *("Detr", "ConditionalDetr", "DeformableDetr", "RTDetr", "RfDetr", "Yolos"),
}
# Wide, tall, tiny, and a sliver. Noise shows a shift by one pixel, and any other filter.
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    for height, width in ((133, 200), (157, 101), (9, 7), (23, 100))
]
CHANGES = [
    *({key: value} for key in ("do_resize", "do_rescale", "do_normalize", "do_pad") for value in (True, False, None)),
    *({key: value} for key in ("do_center_crop", "do_flip_channel_order", "include_top") for value in (True, False)),
    *({"resample": number} for number in (0, 1, 2, 3, 4, 5, None)),
    *({"size": size} for size in (45, [40, 56], {"height": 56, "width": 37}, {"height": 50, "width": 50})),
    *({"size": size} for size in ({"shortest_edge": 45}, {"shortest_edge": 384}, {"longest_edge": 64})),
    *({"size": size} for size in ({"shortest_edge": 50, "longest_edge": 70}, {"max_height": 48, "max_width": 64})),
    *({"size": 45, "default_to_square": value} for value in (True, False, None)),
    *({"do_center_crop": True, "crop_size": size} for size in (31, [30, 35], {"height": 71, "width": 20}, 101)),
    *({"crop_pct": share} for share in (0.8, 1.0, 1.1, None)),
    *({"do_pad": True, "pad_size": {"height": side, "width": side}} for side in (48, 128)),
    *({"size_divisor": divisor, "do_pad": pads} for divisor in (0, 7, 16) for pads in (True, False)),
    {"size": 45, "max_size": 60},
    {"rescale_factor": 1 / 127.5},
    {"rescale_factor": 1 / 127.5, "rescale_offset": True},
    {"do_rescale": False, "rescale_offset": True},
    {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.6, 0.5, 0.4]},
    {"do_normalize": True, "image_mean": 0.3, "image_std": 0.7},
    {"ensure_multiple_of": 14},
    {"ensure_multiple_of": 14, "keep_aspect_ratio": True},
    {"use_square_size": True},
    {"rescale": False},
    {"do_flip_channels": False, "reduce_labels": True, "do_reduce_labels": True, "size_divisibility": 20},
    {"pad_and_return_pixel_mask": False, "do_convert_annotations": False, "format": "coco_panoptic"},
]


@pytest.fixture(scope="module")
def model_types():
    """The classes of each model type, by backend."""
    models.libraries()
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    return IMAGE_PROCESSOR_MAPPING_NAMES


@pytest.fixture(scope="module")
def stock(model_types):
    """Every class by its saved name: the one written with Pillow, if there is one."""
    _, transformers = models.libraries()
    classes = {}
    for names in model_types.values():
        name = names.get("pil") or names["torchvision"]
        classes[name.removesuffix("Pil")] = getattr(transformers, name)
    del classes["TimmWrapperImageProcessor"]  # It runs timm's transform, on timm's config.
    return classes


def outcome(kind, config, photos=PHOTOS):
    """One of "matched", "refused", "invalid" if the library takes no such config, or else how the pixels differ."""
    try:
        stated = from_transformers(config, "it")
    except InputError:
        return "refused"
    for photo in photos:
        try:
            theirs = kind.from_dict(config)(photo, return_tensors="pt")["pixel_values"][0].numpy()
        except (ValueError, TypeError, RuntimeError, AttributeError, ZeroDivisionError):
            return "invalid"
        size = stated.sizes.of((photo.height, photo.width))
        how = stated.at(size)
        ours = how.array(upright_rgb(photo, how), TensorSpec("x", "float32", (1, 3, *size)))
        if ours.shape != theirs.shape:
            return f"{ours.shape} for {theirs.shape}, of {photo.size}"
        levels = np.abs(ours - theirs) * np.reshape(how.std, (-1, 1, 1)) / how.scale
        # The classes that have no Pillow code round as torchvision does.
        most, on_average = (0.01, 0.01) if kind.__name__.endswith("Pil") else (2.01, 0.4)
        if levels.max() > most or levels.mean() > on_average:
            return f"{levels.max():.2f} levels apart, and {levels.mean():.2f} on average, for {photo.size}"
    return "matched"


def saved(kind, **settings):
    return json.loads(kind(**settings).to_json_string())


def small(kind):
    """The class's config at a size that is quick."""
    config = saved(kind)
    sides = {"height": 48, "width": 48, "shortest_edge": 48, "longest_edge": 80}
    config["size"] = {key: sides[key] for key in config["size"]}
    if "crop_size" in config:
        config["crop_size"] = {"height": 40, "width": 40}
    return config


@pytest.mark.slow
def test_each_stock_processor_gives_the_librarys_pixels_or_is_refused(stock, capsys):
    outcomes = {}
    for name, kind in stock.items():
        outcomes[name] = outcome(kind, saved(kind), PHOTOS[:2])
        older = name.replace("ImageProcessor", "FeatureExtractor")
        assert outcome(kind, {"image_processor_type": name}, PHOTOS[2:3]) == outcomes[name], name
        assert outcome(kind, {"feature_extractor_type": older}, PHOTOS[3:]) == outcomes[name], name
    counts = Counter(outcomes.values())
    with capsys.disabled():
        print(
            f"\nOf {len(stock)} stock image processors, {counts['matched']} match and {counts['refused']} are refused."
        )
    assert {name: found for name, found in outcomes.items() if found not in ("matched", "refused")} == {}
    matched = {name.removesuffix("ImageProcessor") for name, found in outcomes.items() if found == "matched"}
    assert matched == set(CLASSES) >= COMMON


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_each_changed_setting_is_followed_or_refused(name, stock):
    kind = stock[f"{name}ImageProcessor"]
    config = small(kind)
    outcomes = {json.dumps(change): outcome(kind, config | change) for change in CHANGES}
    for key in config.keys() - {"image_processor_type", "size", "crop_size"}:
        outcomes[f"no {key}"] = outcome(kind, {other: config[other] for other in config if other != key}, PHOTOS[:1])
    differing = {change: found for change, found in outcomes.items() if found not in ("matched", "refused", "invalid")}
    assert differing == {}
    assert Counter(outcomes.values())["matched"] > len(outcomes) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_every_setting_that_a_class_takes_is_known(name, stock):
    settings = stock[f"{name}ImageProcessor"].valid_kwargs.__annotations__
    known = HARMLESS.union(*(kind.defaults for kind in CLASSES.values()))
    assert {key for key in settings if key not in known and not key.startswith(("codebook_", "mask_group_"))} == set()


def test_a_processor_that_names_no_class_has_its_models(model_types):
    for name, types in MODEL_TYPES.items():
        assert {model_types[model_type]["torchvision"] for model_type in types} == {f"{name}ImageProcessor"}
    assert stated_images({"model_type": "swin"}, {"size": 32}, "it").how.resize == "stretch"
    assert stated_images({"model_type": "resnet"}, {"size": 32}, "it").how.resize_to == 36
    named = {"model_type": "swin", "image_processor_type": "ConvNextImageProcessor"}
    assert stated_images(named, {"size": 32}, "it").how.resize_to == 36


def deep_photo(dtype, peak):
    return Image.fromarray((np.random.default_rng(0).random((30, 40)) * peak).astype(dtype))


def test_transparent_and_deep_photos_are_what_the_library_makes_of_them(stock):
    from transformers.image_utils import load_image

    clear = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8))
    clear.quantize(16).save(indexed := io.BytesIO(), "PNG")
    photos = [clear, clear.convert("LA"), Image.open(indexed), deep_photo(np.uint16, 4095), deep_photo(np.float32, 300)]
    for name in ("CLIP", "ViT"):
        kind = stock[f"{name}ImageProcessor"]
        processor = kind.from_dict(small(kind))
        stated = from_transformers(small(kind), name)
        for photo in photos:
            # A processor that converts nothing fails on these, so its users have `load_image` do that.
            theirs = processor(photo if processor.do_convert_rgb else load_image(photo))["pixel_values"][0]
            ours = stated.how.array(upright_rgb(photo, stated.how), TensorSpec("x", "float32", (1, 3, *stated.size)))
            np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=f"{name}, {photo.mode}")


VIT = {"image_processor_type": "ViTImageProcessor"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, 'no "image_processor_type"'),
        ({"image_processor_type": "DonutImageProcessor", "do_thumbnail": True}, 'DonutImageProcessor.*"do_thumbnail"'),
        ({"image_processor_type": "Owlv2ImageProcessor", "do_pad": True}, 'Owlv2ImageProcessor.*"do_pad"'),
        (VIT | {"auto_map": {"AutoImageProcessor": "own.Processor"}}, '"auto_map"'),
        (VIT | {"do_sharpen": True}, '"do_sharpen" is not a setting'),
        (VIT | {"do_resize": False}, '"do_resize"'),
        (VIT | {"size": {"max_height": 4}}, '"size'),
        (VIT | {"size": -3}, '"size'),
        (VIT | {"size": "large"}, '"size'),
        (VIT | {"resample": 9}, '"resample"'),
        (VIT | {"image_std": [0, 1, 1]}, '"image_std'),
        (VIT | {"image_mean": [0, 1]}, '"image_mean"'),
        (VIT | {"do_pad": True, "pad_size": 256}, '"pad_size"'),
    ],
)
def test_a_refusal_names_the_setting_and_the_next_step(config, words):
    with pytest.raises(InputError, match=rf"cannot follow the image preprocessing of it: .*{words}.*\n.*\[images\]"):
        from_transformers(config, "it")


@pytest.mark.slow
def test_each_form_of_timms_config_gives_its_pixels(capsys):
    models.libraries()
    timm = pytest.importorskip("timm")
    forms = {}
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name).to_dict()
        _, height, width = config["input_size"]
        from_timm(config, name)  # None is refused.
        forms[config["crop_mode"], config["interpolation"], config["crop_pct"], height == width] = config
    configs = [
        config | {"input_size": (3, *(side // 4 for side in config["input_size"][1:]))} for config in forms.values()
    ]
    for mode in ("center", "squash", "border"):
        for share in (0.9, 1.0, 1.15):
            configs += [{"crop_mode": mode, "crop_pct": share, "input_size": (3, 45, width)} for width in (45, 58)]
    for interpolation in ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"):
        configs.append({"interpolation": interpolation, "input_size": (3, 40, 40), "mean": [0.4], "std": [0.3]})
    configs += [{"tag": "nothing is set"}, {"crop_pct": None, "crop_mode": None, "interpolation": None}]

    for config in configs:
        stated = from_timm(config, "it")
        transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
        for photo in PHOTOS:
            ours = stated.how.array(photo, TensorSpec("x", "float32", (1, 3, *stated.size)))
            np.testing.assert_allclose(ours, transform(photo), atol=1e-3, rtol=1e-5, err_msg=str(config))
    with capsys.disabled():
        print(f"\nAll {len(forms)} forms of timm's {len(timm.list_pretrained()):,} configs match.")


@pytest.mark.parametrize("config", [{"crop_mode": "rrc"}, {"interpolation": "random"}, {"crop_border_pixels": 4}])
def test_another_setting_of_timms_is_refused_by_name(config):
    with pytest.raises(InputError, match=f'"{next(iter(config))}"'):
        from_timm(config, "it")
