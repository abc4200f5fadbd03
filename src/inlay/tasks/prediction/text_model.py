"""What a published text model's files say of its lengths and its tokens."""

from typing import Any

from inlay.errors import InputError
from inlay.load.opened import Opened
from inlay.load.pretrained import Pretrained
from inlay.load.recipe import Recipe
from inlay.models.encoder_tokenizer import EncoderTokenizer
from inlay.models.tokenizer import SETTINGS
from inlay.tasks.prediction.encoders import TextSettings

_SHORTER = (32, 128)
_LONGEST_UNASKED = 512
_SHORTEST = 8
_SENTENCE_TRANSFORMER = "sentence_bert_config.json"
# These count positions from after the padding token's id, so their tables have rows that no token gets.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text", "longformer")


def text_lengths(model: Pretrained, recipe: Recipe) -> list[int]:
    """The lengths that were asked for, or else a few, up to that at which the model's library cuts a text."""
    config = model.config.get("text_config") or model.config
    positions = _number(config.get("max_position_embeddings"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= (_number(config.get("pad_token_id")) or 1) + 1
    for length in recipe.context_length:
        if not _SHORTEST <= length <= (positions or length):
            most = f"{positions:,}" if positions else "any number"
            raise InputError(f"{model.name} cannot take {length:,} tokens.", f"choose from {_SHORTEST} to {most}")
    stated = model.settings(_SENTENCE_TRANSFORMER).get("max_seq_length") or model.settings(SETTINGS).get(
        "model_max_length"
    )
    longest = min(filter(None, (_number(stated), positions, _LONGEST_UNASKED)))
    return sorted(set(recipe.context_length)) or [*(each for each in _SHORTER if 1.5 * each <= longest), longest]


def text_settings(model: Pretrained, opened: Opened) -> TextSettings:
    tokenizer = EncoderTokenizer(opened.about.tokenizer or "", f"the tokenizer of {model.name}")
    config = model.config.get("text_config") or model.config
    if tokenizer.highest_id >= (size := _number(config.get("vocab_size")) or tokenizer.highest_id + 1):
        raise InputError(
            f'the tokenizer of {model.name} has ids up to {tokenizer.highest_id}, but "vocab_size" is {size}.',
            "use the tokenizer that belongs to this model",
        )
    named = model.settings(SETTINGS).get("pad_token")
    padding = opened.about.padding_token
    if padding is None:
        padding = tokenizer.token_id(str(named.get("content") if isinstance(named, dict) else named))
    prompts = model.settings("config_sentence_transformers.json")
    return TextSettings(
        padding_token=_number(config.get("pad_token_id")) or 0 if padding is None else padding,
        lowercase=bool(model.settings(_SENTENCE_TRANSFORMER).get("do_lower_case")),
        prefix=str((prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")),
    )


def _number(given: Any) -> int | None:
    return int(given) if isinstance(given, int | float) and 0 < given < 2**31 else None
