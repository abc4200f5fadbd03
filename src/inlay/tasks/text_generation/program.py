"""Turn a decoder into a program: prefill and decode for each part and context, and two graphs for the host."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from inlay import progress, resources
from inlay.backends.toolchain import Toolchain
from inlay.bundle.manifest import Calibration, Origin
from inlay.errors import InputError
from inlay.load.models.adapter_base import check_base
from inlay.load.models.genai_export import GenaiExport
from inlay.load.models.llm import LlmSource, open_llm
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.load.recipe import Recipe
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.decoder import Part, split_into_parts
from inlay.models.states import allow_drafts
from inlay.program import Program
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.tasklib.decoders.corpus import calibration_record, calibration_sequences
from inlay.tasklib.decoders.host_graphs import build_prepare, build_write
from inlay.tasklib.decoders.lengths import context_lengths, draft_length, prefill_length
from inlay.tasklib.decoders.model import Decoder, DecoderGraph
from inlay.tasklib.decoders.self_check import DecoderCheck
from inlay.tasklib.generation.settings import (
    PREPARE,
    WINDOW_HEAD,
    WRITE,
    ContextGraphs,
    DecoderSettings,
    SamplingDefaults,
)
from inlay.tasks.text_generation.library_prompts import PromptComparison

_FEW_CALIBRATION_TOKENS = 1000
_FEW_ROUNDING_TOKENS = 4000
_NO_DRAFTS = "The model's layers have a state that cannot take back a wrong guess, so there is no graph for drafts."
_ADAPTER_BESIDE = "The adapter in the model's folder is merged. If the weights have it already, move it elsewhere."


def decoder_program(recipe: Recipe, toolchain: Toolchain) -> Program:
    if not toolchain.supports("decoders"):
        raise InputError(
            f"{recipe.model[0]} is not an ONNX or TFLite model.",
            f"name one; {toolchain.chip.name} runs no language model",
        )
    found_beside = False
    adapter = None
    source = open_llm(recipe.model[0], recipe.revision_of(0), recipe.adapter, recipe.adapter_revision)
    if isinstance(source, TransformersFolder) and source.adapter:
        adapter = source.adapter
        found_beside = recipe.adapter is None and adapter.source == source.source
        recipe = recipe.overridden(adapter=adapter.source.name, adapter_revision=adapter.source.revision)
    config = source.config
    policy = toolchain.decoder_policy(recipe, source.is_quantized)
    if len(recipe.calibration) > 1:
        raise InputError("a language model is calibrated on one file.", "join the texts")
    lengths = context_lengths(config, recipe.context_length)
    window = prefill_length(recipe.prefill_length, policy.prefill_length(config, lengths[-1]), lengths[0])
    # A window of 1 asks for a single graph.
    drafted = draft_length(recipe.draft_length, policy.draft_length * (window > 1), lengths[0])
    states = config.states(policy.state_storage)
    on_drafts = []
    if not allow_drafts(states):
        drafted = 0
        if recipe.draft_length:
            on_drafts.append(_NO_DRAFTS)
    text = Path(recipe.calibration[0]).expanduser() if recipe.calibration else None
    sequences = calibration_sequences(text, source.tokenizer, lengths[-1], for_rounding=policy.uses_gptq)
    built_in = calibration_sequences(None, source.tokenizer, lengths[-1], for_rounding=True) if drafted else []
    feed = DecoderFeed(source, policy, sequences, lengths[-1], text_for_drafts=built_in)
    graphs = len(lengths) * (1 + (window > 1) + bool(drafted))

    parts = split_into_parts(config, policy.most_weights_in_a_part(graphs))
    largest = max(part.weights(config) for part in parts)
    resources.require_memory(policy.compiler_memory(largest, graphs), "compiling this model")
    on_the_adapter = [_ADAPTER_BESIDE] if found_beside else []
    if adapter:
        source.weights()  # A tensor that does not fit says more than that the base is another.
        on_the_adapter += check_base(adapter, source.source, config.family.names)
    settings = DecoderSettings(
        family=config.family.model_type,
        vocab_size=config.vocab_size,
        states=states,
        prefill_length=window,
        draft_length=drafted,
        end_tokens=source.end_tokens,
        short_factors_end=config.factors_change_at(lengths[-1]),
        sampling=SamplingDefaults.of(source.generation.sampling),
        adapter_sha256=adapter.sha256() if adapter else None,
        contexts={length: _names(len(parts), window, drafted, length, lengths[-1]) for length in reversed(lengths)},
    )
    origin = Origin(name=source.source.name, revision=source.source.revision)
    calibration = calibration_record(text.name if text else None, sequences)
    with progress.step("lay out the graphs"):
        laid_out = list(_graphs(config.within(lengths[-1]), policy, parts, settings))
    check = DecoderCheck(source, policy, feed, lengths[-1], may_grow=recipe.bits_per_weight is None)
    return Program(
        [Decoder(laid_out, origin, feed, check)],
        [origin],
        recipe.overridden(
            precision=policy.precision,
            bits_per_weight=policy.budget,
            context_length=lengths,
            prefill_length=window,
            draft_length=drafted,
        ),
        settings=settings.model_dump(mode="json"),
        files=source.tokenizer.files(),
        config_folder=source.source.folder if isinstance(source, GenaiExport) else None,
        calibration=calibration,
        comparison=PromptComparison(source),
        warnings=[
            *on_the_adapter,
            *on_drafts,
            *_warnings(source, policy, lengths[-1], calibration),
            *source.generation.warnings(lengths[-1]),
            *policy.warnings,
        ],
    )


def _names(parts: int, window: int, drafted: int, length: int, longest: int) -> ContextGraphs:
    def named(kind: str) -> tuple[str, ...]:
        return tuple(f"part{index}_{kind}" + ("" if length == longest else f"_{length}") for index in range(parts))

    return ContextGraphs(
        prefill=named(interface.PREFILL if window > 1 else "decode"),
        decode=named("decode"),
        draft=named("draft") if drafted else (),
    )


def _graphs(
    config: DecoderConfig, policy: DecoderPolicy, parts: Sequence[Part], settings: DecoderSettings
) -> Iterator[DecoderGraph]:
    window = settings.prefill_length
    prepare = build_prepare(config, settings.context_length, with_cache_rows=settings.genai_can_drive)
    yield DecoderGraph(PREPARE, prepare, on_host=True)
    for length, graphs in settings.contexts.items():
        for index, part in enumerate(parts):
            models = {}
            if window > 1:
                name = graphs.prefill[index]
                models[name] = policy.builder(config, window, length, name).build(part, last_only=True)
            name = graphs.decode[index]
            models[name] = policy.builder(config, 1, length, name).build(part)
            if graphs.draft:
                name = graphs.draft[index]
                builder = policy.builder(config, settings.draft_length, length, name)
                models[name] = builder.build(part, logits_name=interface.DRAFT_LOGITS)
            for name, model in models.items():
                yield DecoderGraph(name, model, part=f"part{index}")
    if settings.genai_can_drive:
        yield DecoderGraph(WRITE, build_write(settings.states, settings.context_length), on_host=True)
    if window > 1:
        head = Part(range(config.layers, config.layers), has_head=True)
        yield DecoderGraph(WINDOW_HEAD, policy.builder(config, window, 0, WINDOW_HEAD).build(head))


def _warnings(source: LlmSource, policy: DecoderPolicy, context_length: int, calibration: Calibration) -> Iterator[str]:
    if source.config.unread_settings:
        yield f"config.json has settings that Inlay does not read: {', '.join(source.config.unread_settings)}."
    if isinstance(source, TransformersFolder) and source.packing and policy.precision != "fp16":
        yield (
            f"The checkpoint's {source.packing.quant_method.upper()} weights are rounded again; "
            "the float model gives a better bundle of that size."
        )
    if spare := source.tokenizer.spare_tokens:
        yield f"The model has no embedding for the tokenizer's {', '.join(spare[:5])}; a prompt with one is refused."
    if short := source.config.factors_change_at(context_length):
        yield (
            f"The model changes LongRoPE's factors beyond {short:,} tokens, as Inlay's runtime does. onnxruntime-genai "
            f"cannot, and always uses the long ones; for it, build with --context-length {short} or less."
        )
    if calibration.tokens < _FEW_CALIBRATION_TOKENS:
        yield f"Calibration saw only {calibration.tokens} tokens; other text may fall outside its ranges."
    elif policy.precision == "w4a16" and calibration.file and calibration.tokens < _FEW_ROUNDING_TOKENS:
        yield f"Rounding to 4 bits saw only {calibration.tokens:,} tokens; the built-in text may give a better bundle."
    if source.tokenizer.template is None:
        yield "The model has no chat template, so a prompt is continued as plain text."
