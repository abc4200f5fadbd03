"""Read how a model's authors want its tokens to be chosen. Every key is followed, known to be harmless, or refused."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.models.source import GENAI_CONFIG
from inlay.models.sampling_options import (
    MAX_STOP_STRINGS,
    Probability,
    RepetitionPenalty,
    StopString,
    Temperature,
    TokenLimit,
    TopK,
)

# Older releases of `transformers` wrote this default into every config, so it is no choice of the authors.
_TRANSFORMERS_MAX_LENGTH = 20

# These change answers and Inlay does not implement them. Beside each is the value with which it does nothing.
_REFUSED: dict[str, object] = {
    "blank_penalty": 0,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "generation_kwargs": {},
    "guidance_scale": 1,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "watermarking_config": None,
}
# These are refused likewise, but act only on a model that samples.
_REFUSED_IN_SAMPLING: dict[str, object] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
# This acts only on a model that does not sample.
_REFUSED_IN_GREEDY_SEARCH: dict[str, object] = {"penalty_alpha": 0}
_HARMLESS = {
    # These only tune a beam search, for which "num_beams" is refused.
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
    # The end tokens are read with the tokenizer, and one unpadded prompt needs none of the others.
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
    # These say how the same answer is computed.
    *("attn_implementation", "batch_size", "cache_config", "cache_implementation", "chunk_size", "compile_config"),
    *("continuous_batching_config", "disable_compile", "max_cache_len", "past_present_share_buffer"),
    *("prefill_chunk_size", "renormalize_logits", "use_cache"),
    # This changes only logits that are NaN or infinite, which Inlay reports as an error.
    "remove_invalid_values",
    # These tune speculative decoding, for which Inlay has its own drafts.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight", "assistant_lookbehind"),
    *("is_assistant", "max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("prompt_lookup_num_tokens", "speculation_type", "target_lookbehind", "use_mtp"),
    # These say what is returned beside the answer, and what wrote the file.
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
    *("return_legacy_cache", "_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version"),
    # Some chat models have these for their own code, and `transformers` reads none of them.
    *("chat_format", "trust_remote_code"),
}
# A genai_config.json has no way to pass these on to onnxruntime-genai.
_NOT_IN_GENAI = (
    *("min_p", "suppress_tokens", "min_length", "min_new_tokens", "no_repeat_ngram_size", "begin_suppress_tokens"),
    *("bad_words_ids", "sequence_bias", "stop_strings"),
)
_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Settings(BaseModel):
    """The defaults are those of `transformers`, and the limits are those of the options of `generate`."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    do_sample: bool = False
    temperature: Temperature = 1.0
    top_k: TopK = 50
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    suppress_tokens: list[NonNegativeInt] = []
    max_length: NonNegativeInt | None = None
    max_new_tokens: TokenLimit | None = None
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None
    no_repeat_ngram_size: NonNegativeInt = 0
    begin_suppress_tokens: list[NonNegativeInt] = []
    bad_words_ids: list[_Tokens] = []
    sequence_bias: list[Annotated[tuple[_Tokens, float], Field(strict=False)]] = []
    stop_strings: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    random_seed: int = Field(-1, ge=-1)  # Only onnxruntime-genai has it.


# A config.json may hold these keys in place of a generation_config.json.
GENERATION_KEYS = frozenset(
    {*_Settings.model_fields, *_REFUSED, *_REFUSED_IN_SAMPLING, *_REFUSED_IN_GREEDY_SEARCH, *_HARMLESS}
)


@dataclass(frozen=True)
class ModelSampling:
    """The settings that Inlay follows, under the names that `transformers` has. Each default changes nothing."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    stop_strings: tuple[str, ...] = ()
    random_seed: int | None = None


@dataclass(frozen=True)
class GenerationConfig:
    file: str
    sampling: ModelSampling

    def warnings(self, context_length: int) -> Iterator[str]:
        """Warn of the settings that onnxruntime-genai will not follow, in a bundle of that context."""
        not_followed = []
        if self.file != GENAI_CONFIG:  # The bundle keeps an export's own search.
            not_followed = [key for key in _NOT_IN_GENAI if getattr(self.sampling, key)]
        for key in ("max_new_tokens", "max_length"):
            limit = getattr(self.sampling, key)
            if limit is not None and limit < context_length:
                not_followed.append(key)
        if not_followed:
            yield (
                f"The bundle's {GENAI_CONFIG} cannot give onnxruntime-genai these settings of {self.file}, so only "
                f"Inlay's own runtime follows them: {', '.join(not_followed)}."
            )


def read_generation_config(raw: Mapping[str, Any], file: str, where: str, vocab_size: int) -> GenerationConfig:
    """Read `raw` as `transformers` does. It is from `file`, of the model that `where` names."""
    given = {key: value for key, value in raw.items() if value is not None}
    correct_it = "correct the setting, or remove it, in a local copy"
    try:
        settings = _Settings.model_validate(given)
    except ValidationError as error:
        raise InputError(f"in the {file} of {where}, {describe_invalid(error)}.", correct_it) from None
    does_sample = settings.do_sample and settings.temperature > 0
    _refuse_what_is_not_followed(given, f"the {file} of {where}", does_sample=does_sample)

    biases = {tuple(tokens): bias for tokens, bias in settings.sequence_bias}
    for key, sequences in (("bad_words_ids", settings.bad_words_ids), ("sequence_bias", list(biases))):
        if any(max(tokens) >= vocab_size for tokens in sequences):
            raise InputError(f'in the {file} of {where}, "{key}" has a token beyond the vocabulary.', correct_it)

    stop_strings = settings.stop_strings
    if isinstance(stop_strings, str):
        stop_strings = [stop_strings]
    random_seed = None
    if settings.random_seed != -1:
        random_seed = settings.random_seed
    sampling = ModelSampling(
        repetition_penalty=settings.repetition_penalty,
        suppress_tokens=tuple(token for token in settings.suppress_tokens if token < vocab_size),
        no_repeat_ngram_size=settings.no_repeat_ngram_size,
        begin_suppress_tokens=tuple(token for token in settings.begin_suppress_tokens if token < vocab_size),
        bad_words_ids=tuple(tuple(tokens) for tokens in settings.bad_words_ids),
        sequence_bias=tuple(biases.items()),
        stop_strings=tuple(stop_strings),
        random_seed=random_seed,
    )
    if does_sample:
        sampling = replace(
            sampling,
            do_sample=True,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
        )

    # A count of new tokens replaces the length of the whole text.
    if settings.max_new_tokens:
        sampling = replace(sampling, max_new_tokens=settings.max_new_tokens)
    elif settings.max_length and settings.max_length != _TRANSFORMERS_MAX_LENGTH:
        sampling = replace(sampling, max_length=settings.max_length)
    if settings.min_new_tokens is not None:
        sampling = replace(sampling, min_new_tokens=settings.min_new_tokens)
    else:
        sampling = replace(sampling, min_length=settings.min_length)
    return GenerationConfig(file, sampling)


def _refuse_what_is_not_followed(given: Mapping[str, Any], where: str, *, does_sample: bool) -> None:
    if does_sample:
        refused = _REFUSED | _REFUSED_IN_SAMPLING
    else:
        refused = _REFUSED | _REFUSED_IN_GREEDY_SEARCH
    for key, value in given.items():
        if key not in GENERATION_KEYS:
            raise InputError(
                f'{where} sets "{key}", which Inlay does not know.',
                "if answers do not depend on that setting, remove it in a local copy",
            )
        if key in refused and value != refused[key]:
            raise InputError(
                f'{where} sets "{key}" to {json.dumps(value)[:60]}, which Inlay does not implement.',
                "to have answers without that setting, remove it in a local copy",
            )


def read_genai_search(search: Mapping[str, Any], where: str, vocab_size: int) -> GenerationConfig:
    """Read the "search" of an export as onnxruntime-genai does."""
    # A top_p of 0 is genai's default. Beside a top_k it is no limit, and alone it leaves only the likeliest token.
    config = read_generation_config({"top_p": 0.0, **search}, GENAI_CONFIG, where, vocab_size)
    if config.sampling.top_p == 0 and config.sampling.top_k > 0:
        return replace(config, sampling=replace(config.sampling, top_p=1.0))
    return config
