"""The vision-language families. Each says where its tower lies, how it is connected, and how a photo is marked up."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inlay.models.vision.layout import Markup
from inlay.models.vision.siglip import Connector, NormedMean, PixelShuffle


@dataclass(frozen=True)
class VisionFamily:
    # This stands before the tower's own names, among a checkpoint's plain ones.
    tower: str
    connector: Connector
    markup: Markup
    # These are what `transformers` assumes where the "vision_config", config.json or the processor's file is silent.
    tower_defaults: Mapping[str, Any]
    defaults: Mapping[str, Any]
    processor_defaults: Mapping[str, Any]
    # config.json has the token of a row under one of these.
    row_token_settings: tuple[str, ...]
    # This whole number of config.json, with the tower's patches across a tile, gives the rows across one.
    rows_setting: str
    rows_across: Callable[[int, int], float]
    attends_both_ways: bool = False
    # If this is not set, a build leaves the tower out unless it is asked for photos.
    is_built_by_default: bool = True


IDEFICS3 = VisionFamily(
    tower="vision_model.",
    connector=PixelShuffle("connector.modality_projection.proj.weight"),
    markup=Markup(
        marker="<image>",
        whole="<fake_token_around_image><global-img>{rows}<fake_token_around_image>",
        tile="<fake_token_around_image><row_{row}_col_{column}>{rows}",
        after_a_row="\n",
        after_the_tiles="\n",
    ),
    tower_defaults={"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    defaults={"image_token_id": 128257, "scale_factor": 2},
    processor_defaults={
        "resample": 1,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    },
    row_token_settings=("image_token_id",),
    rows_setting="scale_factor",
    rows_across=lambda scale_factor, patches: patches / scale_factor,
)
GEMMA3 = VisionFamily(
    tower="",
    connector=NormedMean(
        norm="multi_modal_projector.mm_soft_emb_norm.weight", matrix="multi_modal_projector.mm_input_projection_weight"
    ),
    markup=Markup(marker="<start_of_image>", whole="\n\n<start_of_image>{rows}<end_of_image>\n\n"),
    tower_defaults={"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16},
    defaults={"image_token_index": 262144, "mm_tokens_per_image": 256},
    processor_defaults={"resample": 2, "size": {"height": 224, "width": 224}},
    row_token_settings=("image_token_id", "image_token_index"),
    rows_setting="mm_tokens_per_image",
    rows_across=lambda rows, patches: math.sqrt(rows),
    attends_both_ways=True,
    # Its tower has 25 times the work of SmolVLM's, and its photos ask for a prefill window of 256.
    is_built_by_default=False,
)

VISION_FAMILIES = {"idefics3": IDEFICS3, "smolvlm": IDEFICS3, "gemma3": GEMMA3}
