"""What the manifest records of a decoder, and the names of its components."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Record
from inlay.tasklib.generation.kv_cache import CacheLayout
from inlay.tasklib.generation.options import GenerationOptions
from inlay.tasklib.generation.sampling import MAX_LOGIT_BIAS

PREPARE = "prepare"  # on the host: token ids become embeddings, RoPE rows and the mask
WRITE = "write"  # on the host, for onnxruntime-genai: the new rows go into the cache
WINDOW_HEAD = "window_head"  # the head for every position of a window, which only `verify` needs


class ContextGraphs(Record):
    """The components of one context length, part by part. At a prefill length of 1, prefill's are decode's."""

    prefill: tuple[str, ...] = Field(min_length=1)
    decode: tuple[str, ...] = Field(min_length=1)
    draft: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.prefill, *self.decode, *self.draft)))


class SamplingDefaults(Record):
    """How the model's authors want its tokens to be chosen. Each field's default changes nothing."""

    do_sample: bool = False
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: NonNegativeInt = 0
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    suppress_tokens: tuple[NonNegativeInt, ...] = ()
    max_length: PositiveInt | None = None  # This and min_length count the prompt too.
    max_new_tokens: PositiveInt | None = None
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt = 0
    no_repeat_ngram_size: NonNegativeInt = 0
    begin_suppress_tokens: tuple[NonNegativeInt, ...] = ()
    bad_words_ids: tuple[tuple[NonNegativeInt, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[NonNegativeInt, ...], float], ...] = ()
    stop_strings: tuple[str, ...] = ()
    random_seed: NonNegativeInt | None = None

    def options(self) -> GenerationOptions:
        """Those that are options of `generate`, by its names."""
        options = GenerationOptions()
        if self.do_sample:
            options["temperature"] = self.temperature
            options["top_k"] = self.top_k
            options["top_p"] = self.top_p
            options["min_p"] = self.min_p
        if self.repetition_penalty != 1:
            options["repetition_penalty"] = self.repetition_penalty
        if self.suppress_tokens:
            # A finite bias still leaves a choice where a schema allows only suppressed tokens.
            options["logit_bias"] = dict.fromkeys(self.suppress_tokens, -MAX_LOGIT_BIAS)
        if self.max_new_tokens:
            options["max_tokens"] = self.max_new_tokens
        if self.stop_strings:
            options["stop"] = self.stop_strings
        if self.random_seed is not None:
            options["seed"] = self.random_seed
        return options


class DecoderSettings(Record):
    family: str
    vocab_size: PositiveInt
    layers: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    prefill_length: PositiveInt
    draft_length: NonNegativeInt = 0
    cache_dtype: Literal["uint8", "float16"]
    keys_are_columns: bool = False
    end_tokens: tuple[int, ...]
    short_factors_end: PositiveInt | None = None  # the longest text for LongRoPE's short factors, if a longer one fits
    sampling: SamplingDefaults = SamplingDefaults()
    adapter_sha256: str | None = None  # of a merged adapter's files, which the source's own hash covers too
    contexts: dict[PositiveInt, ContextGraphs] = Field(min_length=1)  # from the longest

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        return cls.model_validate(manifest.task.model_dump())

    @property
    def context_length(self) -> int:
        return max(self.contexts)

    @property
    def cache(self) -> CacheLayout:
        return CacheLayout(self.layers, self.kv_heads, self.head_size, self.cache_dtype, self.keys_are_columns)

    def components_to_run(self, *, drafts: bool) -> list[str]:
        contexts = self.contexts.values()
        return [PREPARE, *(name for graphs in contexts for name in graphs.names if drafts or name not in graphs.draft)]


def settings_of(bundle: Bundle) -> DecoderSettings:
    settings = bundle.parse(DecoderSettings, bundle.manifest.task.model_dump())
    for name in (*settings.components_to_run(drafts=True), WRITE):
        if name not in bundle.manifest.components:
            raise bundle.damaged(f'"{name}" is not among the "components"')
    return settings
