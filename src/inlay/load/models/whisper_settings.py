"""The keys of a Whisper checkpoint's JSON files. Each is followed, known to change no transcript, or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.source import CONFIG
from inlay.models.whisper import features
from inlay.models.whisper.config import WhisperConfig

GENERATION = "generation_config.json"
FEATURES = "preprocessor_config.json"
PROCESSOR = "processor_config.json"  # `transformers` 5 saves the same settings here.
_Model = TypeVar("_Model", bound=BaseModel)


class GenerationSettings(BaseModel):
    """The generation settings that Inlay follows. A token that is left out is the tokenizer's."""

    is_multilingual: bool | None = None
    language: str | tuple[str] | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: list[tuple[int, NonNegativeInt | None]] | None = None
    lang_to_id: dict[str, NonNegativeInt] | None = None
    task_to_id: dict[str, NonNegativeInt] | None = None
    decoder_start_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    no_timestamps_token_id: NonNegativeInt | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: NonNegativeInt | None = None


@dataclass(frozen=True)
class Keys:
    """A file's keys. Any other is refused, unless it is null."""

    followed: Collection[str]
    harmless: Collection[str]
    only_at: Mapping[str, object]  # Each of these may have just this value, with which Inlay does as the library does.

    def __contains__(self, key: str) -> bool:
        return key in self.followed or key in self.harmless or key in self.only_at

    def check(self, settings: Mapping[str, Any], file: str, model: str) -> None:
        for key, value in settings.items():
            if value is None or key in self.followed or key in self.harmless:
                continue
            if key not in self.only_at:
                raise refusal(model, file, key, "is a setting that Inlay does not know")
            if value != self.only_at[key]:
                raise refusal(model, file, key, f"is {value!r:.60}, and Inlay follows only {self.only_at[key]!r}")


_ABOUT_THE_FILE = ("transformers_version", "_commit_hash", "_from_model_config")
GENERATION_KEYS = Keys(
    followed=GenerationSettings.model_fields.keys(),
    harmless={
        *_ABOUT_THE_FILE,
        # Whisper's `generate` samples only if its caller gives a temperature, and overrides these.
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        # This only chooses among a caller's temperatures.
        "compression_ratio_threshold",
        # A recording is read as the library reads a long one: with times, and on from wherever a window's text stops.
        *("return_timestamps", "max_length", "max_new_tokens", "max_time", "force_unique_generate_call"),
        # These only tune a beam search, for which "num_beams" is named.
        *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
        # These serve batches, and prompts that a caller gives.
        *("bos_token_id", "pad_token_id", "prev_sot_token_id", "prompt_condition_type"),
        # These say how the same transcript is computed.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
        *("continuous_batching_config", "prefill_chunk_size", "renormalize_logits", "remove_invalid_values"),
        # These tune speculative decoding.
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens"),
        *("max_matching_ngram_size", "speculation_type", "use_mtp"),
        # These say what is returned beside the transcript.
        *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
        *("alignment_heads", "return_token_timestamps", "return_segments", "num_frames"),
    },
    only_at={
        "num_beams": 1,
        "num_return_sequences": 1,
        "min_length": 0,
        "min_new_tokens": 0,
        "repetition_penalty": 1,
        "encoder_repetition_penalty": 1,
        "no_repeat_ngram_size": 0,
        "encoder_no_repeat_ngram_size": 0,
        "guidance_scale": 1,
        "penalty_alpha": 0,
        "token_healing": False,
        "bad_words_ids": [],
        "sequence_bias": [],
        "stop_strings": [],
        "condition_on_prev_tokens": False,
        # These two are the limits by which Inlay drops a window that has no speech.
        "no_speech_threshold": 0.6,
        "logprob_threshold": -1,
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
        **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids")),
        "assistant_ensemble_weight": None,
    },
)

_CONFIG_HARMLESS = {
    *_ABOUT_THE_FILE,
    *("architectures", "_name_or_path", "name_or_path", "dtype", "torch_dtype", "tokenizer_class", "processor_class"),
    # These act only in training.
    *("dropout", "attention_dropout", "activation_dropout", "encoder_layerdrop", "decoder_layerdrop", "init_std"),
    *("apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob"),
    *("mask_feature_length", "mask_feature_min_masks", "gradient_checkpointing", "finetuning_task"),
    # These are for the classifier of the same family, and for the times of words.
    *("use_weighted_layer_sum", "classifier_proj_size", "id2label", "label2id", "num_labels", "problem_type"),
    "median_filter_width",
    # These say how the library computes and returns the same numbers.
    *("return_dict", "chunk_size_feed_forward", "torchscript", "use_bfloat16", "tf_legacy_loss"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset"),
    # Other tools leave these, and the library does not read them.
    *("transformers.js_config", "unsloth_version", "unsloth_fixed"),
}
_FEATURES_HARMLESS = {
    "processor_class",
    # The library computes these again from the others.
    *("n_samples", "nb_max_frames", "mel_filters"),
    # It normalizes only if its caller asks, and the model takes no mask.
    *("do_normalize", "return_attention_mask"),
}


def config_keys(config: WhisperConfig) -> Keys:
    return Keys(
        followed=WhisperConfig.model_fields.keys(),
        harmless=_CONFIG_HARMLESS,
        only_at={
            "model_type": "whisper",
            "is_encoder_decoder": True,
            **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
            "pruned_heads": {},
            # To the library these are other names of the encoder's sizes.
            "hidden_size": config.d_model,
            "num_hidden_layers": config.encoder_layers,
            "num_attention_heads": config.encoder_attention_heads,
            "num_key_value_heads": config.encoder_attention_heads,
        },
    )


def feature_keys(config: WhisperConfig) -> Keys:
    return Keys(
        followed=(),
        harmless=_FEATURES_HARMLESS,
        only_at={
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": config.num_mel_bins,
            "chunk_length": 2 * config.max_source_positions * features.HOP / features.RATE,
            "sampling_rate": features.RATE,
            "hop_length": features.HOP,
            "n_fft": features.FFT,
            "padding_side": "right",
            "padding_value": 0,
            "dither": 0,
        },
    )


def read_config(model: Pretrained) -> WhisperConfig:
    config = _parsed(WhisperConfig, model.config, CONFIG, model.name)
    architecture = {key: value for key, value in model.config.items() if key not in GENERATION_KEYS}
    config_keys(config).check(architecture, CONFIG, model.name)
    return config


def check_features(model: Pretrained, config: WhisperConfig) -> None:
    nested = model.settings(PROCESSOR).get("feature_extractor")
    if isinstance(nested, dict):
        feature_keys(config).check(nested, PROCESSOR, model.name)
    else:
        feature_keys(config).check(model.settings(FEATURES), FEATURES, model.name)


def read_generation(model: Pretrained) -> tuple[GenerationSettings, str]:
    """The settings, and the file that has them. As for the library, that is config.json only if it has no other."""
    given = model.settings(GENERATION)  # This fetches the file, if there is one.
    if model.has(GENERATION):
        file = GENERATION
    else:
        file = CONFIG
        given = {key: value for key, value in model.config.items() if key in GENERATION_KEYS}
    GENERATION_KEYS.check(given, file, model.name)
    if given.get("forced_decoder_ids") is None:  # This one the library looks for in both files.
        given = given | {"forced_decoder_ids": model.config.get("forced_decoder_ids")}
    return _parsed(GenerationSettings, given, file, model.name), file


def refusal(model: str, file: str, key: str, why: str) -> InputError:
    return InputError(
        f'"{key}" in the {file} of {model} {why}.', "if the model can do without it, remove it in a local copy"
    )


def _parsed(kind: type[_Model], settings: Mapping[str, Any], file: str, model: str) -> _Model:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise InputError(
            f"in the {file} of {model}, {describe_invalid(error)}.", "compare it with that of openai/whisper-tiny"
        ) from None
