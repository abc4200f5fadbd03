"""What the manifest records of a decoder, and the names of its components."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Record
from inlay.models.sampling_options import MAX_LOGIT_BIAS, Probability, RepetitionPenalty, Temperature, TokenLimit, TopK
from inlay.models.states import StateSpec, total_bytes
from inlay.models.vision.layout import ENCODER, PhotoLayout
from inlay.tasklib.generation.options import GenerationOptions

# On the host, this turns token ids into embeddings, RoPE rows and masks.
PREPARE = "prepare"
# On the host, these give a step the states that onnxruntime-genai holds, and put the step's new rows into those.
READ = "read"
WRITE = "write"
# This is the head for every position of a window, which only `verify` needs.
WINDOW_HEAD = "window_head"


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
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    suppress_tokens: tuple[NonNegativeInt, ...] = ()
    # This and min_length count the prompt too.
    max_length: PositiveInt | None = None
    max_new_tokens: TokenLimit | None = None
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
    states: tuple[StateSpec, ...] = Field(min_length=1)
    prefill_length: PositiveInt
    draft_length: NonNegativeInt = 0
    end_tokens: tuple[int, ...]
    # This is the longest text for LongRoPE's short factors, if a longer one fits.
    short_factors_end: PositiveInt | None = None
    sampling: SamplingDefaults = SamplingDefaults()
    # This is the hash of a merged adapter's files, which the source's own hash covers too.
    adapter_sha256: str | None = None
    # A bundle that has this has an encoder for photos too.
    photos: PhotoLayout | None = None
    # The longest context comes first.
    contexts: dict[PositiveInt, ContextGraphs] = Field(min_length=1)

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        return cls.model_validate(manifest.task.model_dump())

    @property
    def context_length(self) -> int:
        return max(self.contexts)

    def cache_bytes(self, context_length: int) -> int:
        """The memory of one sequence's states."""
        return total_bytes(self.states, context_length)

    @property
    def genai_stages(self) -> tuple[str, ...]:
        """The components that only onnxruntime-genai runs. It needs a cache of keys and values in some layer."""
        if not any(state.is_cache for state in self.states):
            return ()
        if all(state.kind == "full_cache" for state in self.states):
            return (WRITE,)
        return (READ, WRITE)

    def components_to_run(self, *, drafts: bool, photos: bool = True) -> list[str]:
        names = [PREPARE]
        if photos and self.photos:
            names.append(ENCODER)
        for graphs in self.contexts.values():
            for name in graphs.names:
                if drafts or name not in graphs.draft:
                    names.append(name)
        return names


def is_for_genai(manifest: Manifest) -> bool:
    """Whether the bundle has the stages with which onnxruntime-genai drives it."""
    return WRITE in manifest.components


def settings_of(bundle: Bundle) -> DecoderSettings:
    settings = bundle.parse(DecoderSettings, bundle.manifest.task.model_dump())
    needed = settings.components_to_run(drafts=True)
    if is_for_genai(bundle.manifest):
        needed += settings.genai_stages
    for name in needed:
        if name not in bundle.manifest.components:
            raise bundle.damaged(f'"{name}" is not among the "components"')
    return settings
