"""Read a language model into a program of one decoder, to which a task may add other models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from inlay import progress
from inlay.backends.toolchain import Toolchain
from inlay.bundle.manifest import Calibration, Origin
from inlay.errors import InputError
from inlay.load.models.adapter_base import check_base
from inlay.load.models.genai_export import GenaiExport
from inlay.load.models.llm import LlmSource, adapter_of, open_llm
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.load.recipe import Recipe
from inlay.models.spliced import SplicedRows
from inlay.models.states import allow_drafts
from inlay.models.vision.layout import PhotoLayout
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.tasklib.decoders.corpus import calibration_record, calibration_sequences
from inlay.tasklib.decoders.graphs import lay_out_graphs, name_graphs
from inlay.tasklib.decoders.lengths import context_lengths, draft_length, prefill_length
from inlay.tasklib.decoders.model import Decoder
from inlay.tasklib.decoders.self_check import DecoderCheck
from inlay.tasklib.generation.settings import DecoderSettings, SamplingDefaults
from inlay.tasklib.program import Program

_FEW_CALIBRATION_TOKENS = 1000
_FEW_ROUNDING_TOKENS = 4000
_NO_DRAFTS = "The model's layers have a state that cannot take back a wrong guess, so there is no graph for drafts."
_ADAPTER_BESIDE = "The adapter in the model's folder is merged. If the weights have it already, move it elsewhere."


def open_source(recipe: Recipe, toolchain: Toolchain) -> LlmSource:
    if not toolchain.supports("decoders"):
        raise InputError(
            f"{recipe.model[0]} is not an ONNX or TFLite model.",
            f"name one; {toolchain.chip.name} runs no language model",
        )
    return open_llm(recipe.model[0], recipe.revision_of(0), recipe.adapter, recipe.adapter_revision)


@dataclass(frozen=True)
class WithPhotos:
    """What a decoder needs of the encoder beside it."""

    layout: PhotoLayout
    sequences: Sequence[Sequence[int]]
    spliced: SplicedRows


def decoder_program(
    source: LlmSource, recipe: Recipe, toolchain: Toolchain, photos: WithPhotos | None = None
) -> Program:
    config = source.config
    policy = toolchain.decoder_policy(recipe, source.is_quantized)
    text = _calibration_file(recipe)
    settings = decoder_settings(source, policy, recipe, photos.layout if photos else None)
    context = settings.context_length

    sequences = calibration_sequences(text, source.tokenizer, context, for_rounding=policy.uses_gptq)
    text_for_drafts = []
    if settings.draft_length:
        text_for_drafts = calibration_sequences(None, source.tokenizer, context, for_rounding=True)
    feed = DecoderFeed(source, policy, sequences, context, text_for_drafts=text_for_drafts)
    if photos:
        feed.calibrate_on_photos(photos.sequences, photos.spliced)
    calibration = calibration_record(text.name if text else None, sequences)
    warnings = [
        *_check_adapter(source, recipe),
        *_warnings_on_model(source, policy, context),
        *_warnings_on_options(recipe, policy, settings, calibration),
        *source.generation.warnings(context),
        *policy.warnings,
    ]

    origin = Origin(name=source.source.name, revision=source.source.revision)
    with progress.step("lay out the graphs"):
        graphs = lay_out_graphs(config, policy, settings)
    check = DecoderCheck(source, policy, feed, context, may_grow=recipe.bits_per_weight is None)
    return Program(
        [Decoder(graphs, origin, feed, check)],
        [origin],
        _settled(recipe, source, policy, settings),
        settings=settings.model_dump(mode="json"),
        files=source.tokenizer.files(),
        config_folder=source.source.folder if isinstance(source, GenaiExport) else None,
        calibration=calibration,
        warnings=warnings,
    )


def _calibration_file(recipe: Recipe) -> Path | None:
    if len(recipe.calibration) > 1:
        raise InputError("a language model is calibrated on one file.", "join the texts")
    if not recipe.calibration:
        return None
    return Path(recipe.calibration[0]).expanduser()


def decoder_settings(
    source: LlmSource, policy: DecoderPolicy, recipe: Recipe, photos: PhotoLayout | None
) -> DecoderSettings:
    config = source.config
    lengths = context_lengths(config, recipe.context_length, only_given=recipe.one_context)
    shortest = lengths[0]
    longest = lengths[-1]
    least_window = 1
    if photos and photos.attends_both_ways:
        least_window = photos.rows_per_tile
    window = prefill_length(recipe.prefill_length, max(policy.prefill_length(config, longest), least_window), shortest)
    if window < least_window:
        raise InputError(
            f"the prefill length is {window}, and this model reads a photo's {least_window} tokens in one step.",
            f"give a --prefill-length and a --context-length of at least {least_window}",
        )
    # A window of 1 asks for a single graph.
    usual_draft = policy.draft_length if window > 1 else 0
    draft = draft_length(recipe.draft_length, usual_draft, shortest)
    states = config.within(longest).states(policy.state_storage)
    if not allow_drafts(states):
        draft = 0

    adapter = adapter_of(source)
    return DecoderSettings(
        family=config.family.model_type,
        vocab_size=config.vocab_size,
        states=states,
        prefill_length=window,
        draft_length=draft,
        end_tokens=source.end_tokens,
        short_factors_end=config.factors_change_at(longest),
        sampling=SamplingDefaults.of(source.generation.sampling),
        adapter_sha256=adapter.sha256() if adapter else None,
        photos=photos,
        contexts=name_graphs(config, policy, lengths, window, draft),
    )


def _settled(recipe: Recipe, source: LlmSource, policy: DecoderPolicy, settings: DecoderSettings) -> Recipe:
    """The recipe with the defaults spelled out, and with the adapter pinned."""
    adapter = adapter_of(source)
    if adapter:
        recipe = recipe.overridden(adapter=adapter.source.name, adapter_revision=adapter.source.revision)
    return recipe.overridden(
        precision=policy.precision,
        bits_per_weight=policy.budget,
        context_length=tuple(sorted(settings.contexts)),
        prefill_length=settings.prefill_length,
        draft_length=settings.draft_length,
    )


def _check_adapter(source: LlmSource, recipe: Recipe) -> list[str]:
    """Refuse an adapter that was trained on another model. Returns warnings."""
    adapter = adapter_of(source)
    if adapter is None:
        return []
    warnings = []
    if recipe.adapter is None and adapter.source == source.source:
        warnings.append(_ADAPTER_BESIDE)
    source.weights()  # A tensor that does not fit says more than that the base is another.
    warnings += check_base(adapter, source.source, source.config.family.names)
    return warnings


def _warnings_on_model(source: LlmSource, policy: DecoderPolicy, context_length: int) -> Iterator[str]:
    if source.config.unread_settings:
        yield f"config.json has settings that Inlay does not read: {', '.join(source.config.unread_settings)}."
    if isinstance(source, TransformersFolder) and source.packing and policy.precision != "fp16":
        yield (
            f"The checkpoint's {source.packing.quant_method.upper()} weights are rounded again; "
            "the float model gives a better bundle of that size."
        )
    spare = source.tokenizer.spare_tokens
    if spare:
        yield f"The model has no embedding for the tokenizer's {', '.join(spare[:5])}; a prompt with one is refused."
    short = source.config.factors_change_at(context_length)
    if short:
        yield (
            f"The model changes LongRoPE's factors beyond {short:,} tokens, as Inlay's runtime does. onnxruntime-genai "
            f"cannot, and always uses the long ones; for it, build with --context-length {short} or less."
        )
    if source.tokenizer.template is None:
        yield "The model has no chat template, so a prompt is continued as plain text."


def _warnings_on_options(
    recipe: Recipe, policy: DecoderPolicy, settings: DecoderSettings, calibration: Calibration
) -> Iterator[str]:
    if recipe.draft_length and not settings.draft_length:
        yield _NO_DRAFTS
    if calibration.tokens < _FEW_CALIBRATION_TOKENS:
        yield f"Calibration saw only {calibration.tokens} tokens; other text may fall outside its ranges."
    elif policy.precision == "w4a16" and calibration.file and calibration.tokens < _FEW_ROUNDING_TOKENS:
        yield f"Rounding to 4 bits saw only {calibration.tokens:,} tokens; the built-in text may give a better bundle."
