"""Hold a decoder's predictions on a text to those of the float model that it came from."""

import math
from pathlib import Path

from inlay import resources
from inlay.backends.loader import Loaded, Loader
from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin, Verification
from inlay.errors import InputError
from inlay.files import PathLike, sha256_of_all
from inlay.load.models.llm import LlmSource, open_llm
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.models.tokenizer import Tokenizer
from inlay.results import Place, VerifyResult
from inlay.tasklib.decoders.corpus import held_out_passages, passages_of
from inlay.tasklib.decoders.judging import judge, rank_layers
from inlay.tasklib.decoders.scoring import Passage, score
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import WINDOW_HEAD, DecoderSettings, settings_of
from inlay.tasklib.tools import VerifyOptions, recipe_of, record_of, refuse_changed_source

DEFAULT_TOKENS = 2048
MAX_TOKENS = 262_144
# A decoded token costs the emulator about a third of what a whole prefill window does.
_EMULATOR_WINDOWS = 2
_DECODED_ON_EMULATOR = 2


def load_for_scoring(loader: Loader, place: Place) -> Loaded:
    """Open the graphs that generation needs, and the head for a whole window if there is one for this place."""
    has_head = WINDOW_HEAD in loader.manifest.components and place != "device"
    return loader.load(place, [*settings_of(loader.bundle).components_to_run(drafts=True), *[WINDOW_HEAD] * has_head])


def decoded_per_window(settings: DecoderSettings, place: Place) -> int:
    return _DECODED_ON_EMULATOR if place == "emulator" else max(settings.prefill_length // 8, 1)


def verify_predictions(loader: Loader, place: Place, options: VerifyOptions) -> tuple[VerifyResult, Verification]:
    bundle = loader.bundle
    settings = settings_of(bundle)
    _check_options(bundle, options)
    decoded = decoded_per_window(settings, place)
    turn = settings.prefill_length + decoded + settings.draft_length
    usual = _EMULATOR_WINDOWS * turn if place == "emulator" else DEFAULT_TOKENS
    wanted = options.tokens or usual

    bundle.check_files("host")
    tokenizer = Tokenizer.from_bundle(bundle.folder, settings.vocab_size)
    text = None if options.text is None else Path(options.text)
    passages = _passages(text, tokenizer, settings.context_length, wanted)
    if not passages:
        raise InputError(f"{text} is too short to predict anything from.", "give a few pages of text")
    source = _open_source(bundle, settings, options.reference)
    reference = source.reference()
    loaded = load_for_scoring(loader, place)
    scores = score(static_model(settings, loaded), reference, passages, decoded, source.config.short_factors_end)
    files = loaded.files
    del reference, loaded  # Tracing the loss needs their memory.
    resources.release_memory()
    policy = toolchain_for(chip_of(bundle)).decoder_policy(recipe_of(bundle), source.is_quantized)
    layers = rank_layers(bundle, source, policy, passages, scores)

    warnings = []
    if options.tokens and scores.overall.tokens < options.tokens:
        warnings.append(f"The text gave {scores.overall.tokens:,} of the {options.tokens:,} tokens asked for.")
    if text and bundle.manifest.calibration.file == text.name:
        warnings.append(f"The bundle was calibrated on a file named {text.name}; other text is a fairer test.")
    judgement = judge(scores, passages, place, bundle.manifest, layers)
    result = VerifyResult(
        ran_on=place,
        ran=loader.describe(place),
        files=files,
        reference=source.source.name,
        text=text.name if text else "the built-in text",
        tokens=scores.overall.tokens,
        kl=scores.overall.kl,
        top1=scores.overall.top1,
        perplexity=scores.perplexity,
        reference_perplexity=scores.reference_perplexity,
        graphs=scores.by_graph,
        max_kl=options.max_kl,
        passed=None if options.max_kl is None else scores.overall.kl <= options.max_kl,
        warnings=tuple(warnings),
        verdict=judgement.verdict,
        verdict_reason=judgement.reason,
        layers=tuple(layers),
    )
    origin = Origin(name=source.source.name, revision=source.source.revision)
    measures = ["text", "tokens", "top1", "reference_perplexity"]
    if math.isfinite(result.kl):  # JSON has no NaN.
        measures += ["kl", "perplexity"]
    return result, record_of(result, origin, *measures)


def _passages(text: Path | None, tokenizer: Tokenizer, context_length: int, wanted: int) -> list[Passage]:
    """The start of the file. The built-in text starts with what the build was judged on, and ends with long prose."""
    passages = []
    if text is None:
        held_out = held_out_passages(tokenizer, context_length, "sample")
        held_out += held_out_passages(tokenizer, context_length, "spare")
        for passage in held_out:
            if wanted:
                passages.append(Passage(passage.tokens[:wanted], passage.following[:wanted]))
                wanted -= len(passages[-1].tokens)
    return passages + passages_of(text, tokenizer, context_length, wanted)


def _check_options(bundle: Bundle, options: VerifyOptions) -> None:
    if options.input is not None or options.min_sqnr is not None:
        raise InputError(
            f"{bundle.folder} holds a language model, which is verified on text.", "use --text and --max-kl"
        )
    if options.tokens is not None and (not isinstance(options.tokens, int) or not 1 <= options.tokens <= MAX_TOKENS):
        raise InputError(f"cannot verify on {options.tokens!r} tokens.", f"choose a number from 1 to {MAX_TOKENS:,}")
    if options.max_kl is not None and not 0 <= options.max_kl < float("inf"):
        raise InputError(f"the KL limit is {options.max_kl}.", "give a number, 0 or more")


def _open_source(bundle: Bundle, settings: DecoderSettings, reference: PathLike | None) -> LlmSource:
    origin = bundle.manifest.source
    next_step = "name the float model with --reference"
    if reference is None and origin.revision is None and not Path(origin.name).is_dir():
        raise InputError(f"the bundle was built from {origin.name}, which is not there now.", next_step)
    recipe = recipe_of(bundle)
    has_local_adapter = recipe.adapter is not None and recipe.adapter_revision is None
    if reference is None and has_local_adapter and not Path(str(recipe.adapter)).is_dir():
        raise InputError(f"the bundle was built with the adapter {recipe.adapter}, which is not there now.", next_step)
    built_from = origin.name, origin.revision, recipe.adapter, recipe.adapter_revision
    source = open_llm(*built_from) if reference is None else open_llm(reference)
    if reference is None and (origin.revision is None or has_local_adapter):
        _refuse_changed_files(origin, settings, source)
    if source.config.max_positions < settings.context_length:
        raise InputError(f"{source.source.name} has fewer positions than the bundle's context.", next_step)
    if source.config.vocab_size != settings.vocab_size:
        raise InputError(
            f"{source.source.name} has {source.config.vocab_size:,} tokens in its vocabulary, "
            f"and the bundle has {settings.vocab_size:,}.",
            next_step,
        )
    return source


def _refuse_changed_files(origin: Origin, settings: DecoderSettings, source: LlmSource) -> None:
    """The source's hash covers the model and its adapter. The adapter's own tells which of them has changed."""
    sha256 = sha256_of_all(source.model_files())
    adapter = source.adapter if isinstance(source, TransformersFolder) else None
    if adapter and origin.sha256 not in (None, sha256) and settings.adapter_sha256 != adapter.sha256():
        changed = f"the adapter, {adapter.source.name},"
        if settings.adapter_sha256 is None:
            changed = f"the source, {origin.name}, or {changed}"
        raise InputError(
            f"{changed} has changed since the bundle was built from it.",
            "build the bundle again, or name the merged model to hold it to with --reference",
        )
    refuse_changed_source(origin, sha256)
