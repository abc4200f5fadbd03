"""Inlay's own reading of images and texts, beside that of the libraries which the models come from."""

import numpy as np
import pytest

import published_models as models
from inlay import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.image_processors import from_timm, from_transformers
from inlay.models.encoder_tokenizer import EncoderTokenizer

SIZES = [(500, 333), (301, 457), (64, 64), (230, 1000)]
IMAGENET = {"do_normalize": True, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def assert_same_pixels(stated, library):
    for size in SIZES:
        photo = models.Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
        ours = stated.how.array(photo, TensorSpec("x", "float32", (1, 3, *stated.size)))
        levels = np.abs(ours - library(photo).numpy()) * np.max(stated.how.std) / stated.how.scale
        assert levels.max() < 0.01, size


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 224, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        ("ConvNext", {"size": 224, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
        ("CLIP", {"size": 224, "crop_size": 224, "do_center_crop": True, "resample": 3, **IMAGENET}),
        (
            "Bit",
            {
                "size": {"shortest_edge": 256},
                "crop_size": {"height": 224, "width": 200},
                "do_center_crop": True,
                "resample": 3,
                **IMAGENET,
            },
        ),
        (
            "DeiT",
            {
                "size": {"height": 256, "width": 256},
                "crop_size": 224,
                "do_center_crop": True,
                "resample": 3,
                **IMAGENET,
            },
        ),
        (
            "MobileViT",
            {"size": 288, "crop_size": 256, "do_center_crop": True, "do_flip_channel_order": True, "resample": 3},
        ),
        ("RTDetr", {"size": {"height": 320, "width": 480}, **IMAGENET, "do_normalize": False}),
    ],
)
def test_an_image_processors_file_is_followed(kind, settings):
    _, transformers = models.libraries()
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    assert_same_pixels(
        from_transformers(settings, kind), lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0]
    )


@pytest.mark.parametrize("changes", [{}, {"crop_mode": "squash"}, {"crop_pct": 1.0, "interpolation": "bilinear"}])
def test_a_config_of_timms_is_followed(changes):
    data = pytest.importorskip("timm.data")
    settings = {
        "input_size": (3, 224, 224),
        "crop_pct": 0.95,
        "interpolation": "bicubic",
        "mean": (0.5, 0.4, 0.3),
        "std": (0.2,) * 3,
    } | changes
    assert_same_pixels(from_timm(settings, "timm"), data.create_transform(**settings))


@pytest.mark.parametrize("settings", [{}, {"size": {"max_height": 4}}, {"size": -3}, {"size": 8, "resample": 9}])
def test_an_unreadable_processor_is_refused(settings):
    with pytest.raises(InputError, match="cannot follow the image preprocessing of it"):
        from_transformers(settings, "it")


def test_texts_and_pairs_are_cut_as_transformers_cuts_them():
    library = models.tokenizer()
    ours = EncoderTokenizer(library.backend_tokenizer.to_str(), "it")
    texts = ["the " * count + "film" for count in (0, 2, 5, 6, 20)]
    for longest in (12, 13):
        for item in [(text,) for text in texts] + [(first, second) for first in texts for second in texts]:
            expected = library(*item, truncation=True, max_length=longest, return_token_type_ids=True)
            tokens = ours.encode(item, longest)
            assert (tokens.ids, tokens.type_ids) == (expected["input_ids"], expected["token_type_ids"]), item
            assert tokens.is_cut == (len(library(*item)["input_ids"]) > longest)


def test_words_are_found_where_transformers_has_them():
    library = models.tokenizer()
    text = "  Paris's  rivers (U.S.)\twere  naïve, 東京 x2!"
    encoding = library(text, add_special_tokens=False)
    expected = {
        encoding.word_ids().index(word): tuple(encoding.word_to_chars(word)) for word in set(encoding.word_ids())
    }
    ours = EncoderTokenizer(library.backend_tokenizer.to_str(), "it")
    assert ours.words(text, 100) == expected
    assert ours.words(text, 4) == {token: span for token, span in expected.items() if token < 4}
