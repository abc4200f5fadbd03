"""Read how a model's authors want its tokens to be chosen."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.source import GENAI_CONFIG

_TRANSFORMERS_MAX_LENGTH = 20  # Older releases wrote this default into every config, so it is no choice of the authors.

# These change answers and Inlay does not follow them. Beside each is the value with which it does nothing.
_NOT_FOLLOWED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "random_seed": -1,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_HARMLESS = {
    # These only tune a beam search, for which "num_beams" is named.
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
    # The end tokens are read with the tokenizer, and one unpadded prompt needs none of the others.
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
    # These say how the same answer is computed.
    *("batch_size", "cache_config", "cache_implementation", "chunk_size", "compile_config", "disable_compile"),
    *("continuous_batching_config", "max_cache_len", "past_present_share_buffer", "prefill_chunk_size"),
    *("renormalize_logits", "use_cache"),
    # These tune speculative decoding, for which Inlay has its own drafts.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "is_assistant"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule", "prompt_lookup_num_tokens"),
    *("speculation_type", "target_lookbehind", "use_mtp"),
    # These say what is returned beside the answer, and what wrote the file.
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
    *("_commit_hash", "_from_model_config", "transformers_version"),
}


class _Settings(BaseModel):
    """The defaults are those of `transformers`, and the limits are those of the options of `generate`."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    do_sample: bool = False
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: NonNegativeInt = 50
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    suppress_tokens: list[NonNegativeInt] = []
    max_length: NonNegativeInt | None = None
    max_new_tokens: PositiveInt | None = None


# What a config.json may hold in place of a generation_config.json.
GENERATION_KEYS = frozenset({*_Settings.model_fields, *_NOT_FOLLOWED, *_HARMLESS})


@dataclass(frozen=True)
class ModelSampling:
    """The settings that Inlay follows. Each field's default changes nothing."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class GenerationConfig:
    file: str
    sampling: ModelSampling
    not_followed: tuple[str, ...]  # the keys that change answers, or that Inlay does not know
    length_limits: Mapping[str, int]

    def warnings(self, context_length: int) -> Iterator[str]:
        """What the user must know of this config, in a bundle of that context."""
        not_followed = list(self.not_followed)
        for key, limit in self.length_limits.items():
            if limit < context_length:
                not_followed.append(key)
        if not_followed:
            yield (
                f"{self.file} has settings that Inlay does not follow, so answers may differ from the original's: "
                f"{', '.join(not_followed)}."
            )
        if self.sampling.min_p:
            yield f"onnxruntime-genai has no min_p, so only Inlay's own runtime follows that of {self.file}."
        if self.sampling.suppress_tokens:
            yield f"onnxruntime-genai has no suppress_tokens, so only Inlay's own runtime follows those of {self.file}."


def read_generation_config(raw: Mapping[str, Any], file: str, where: str, vocab_size: int) -> GenerationConfig:
    """The settings in `raw`, as `transformers` takes them. They are from `file`, of the model that `where` names."""
    given = {key: value for key, value in raw.items() if value is not None}
    try:
        settings = _Settings.model_validate(given)
    except ValidationError as error:
        raise InputError(
            f"in the {file} of {where}, {describe_invalid(error)}.",
            "correct the setting, or remove it, in a local copy",
        ) from None

    sampling = ModelSampling(
        repetition_penalty=settings.repetition_penalty,
        suppress_tokens=tuple(token for token in settings.suppress_tokens if token < vocab_size),
    )
    if settings.do_sample and settings.temperature > 0:
        sampling = replace(
            sampling,
            do_sample=True,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
        )

    not_followed = []
    for key, value in given.items():
        is_understood = key in _Settings.model_fields or key in _HARMLESS
        if not is_understood and value != _NOT_FOLLOWED.get(key):
            not_followed.append(key)

    length_limits = {}
    if settings.max_new_tokens:
        length_limits["max_new_tokens"] = settings.max_new_tokens
    elif settings.max_length and settings.max_length != _TRANSFORMERS_MAX_LENGTH:
        length_limits["max_length"] = settings.max_length
    return GenerationConfig(file, sampling, tuple(not_followed), length_limits)


def read_genai_search(search: Mapping[str, Any], where: str, vocab_size: int) -> GenerationConfig:
    """The "search" of an export, as onnxruntime-genai takes it."""
    # A top_p of 0 is genai's default. Beside a top_k it is no limit, and alone it leaves only the likeliest token.
    config = read_generation_config({"top_p": 0.0, **search}, GENAI_CONFIG, where, vocab_size)
    if config.sampling.top_p == 0 and config.sampling.top_k > 0:
        return replace(config, sampling=replace(config.sampling, top_p=1.0))
    return config
