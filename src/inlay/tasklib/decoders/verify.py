"""Hold a decoder's predictions on a text to those of the float model that it came from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inlay import resources
from inlay.backends.loader import Loaded, Loader
from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.files import PathLike, sha256_of_all
from inlay.load.models.llm import LlmSource, adapter_of, open_llm
from inlay.models.tokenizer import Tokenizer
from inlay.results import Place
from inlay.task_results import DecoderScores, LayerLoss
from inlay.tasklib.decoders.corpus import held_out_passages, passages_of
from inlay.tasklib.decoders.judging import judge, rank_layers
from inlay.tasklib.decoders.scoring import Passage, Scores, score
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import WINDOW_HEAD, DecoderSettings, settings_of
from inlay.tasklib.recipes import recipe_of
from inlay.tasklib.scores import (
    BUILT_IN_TEXT,
    NAME_THE_REFERENCE,
    Score,
    VerifyOptions,
    refuse_changed_source,
    require_source,
)
from inlay.verdicts import Judgement

DEFAULT_TOKENS = 2048
# A decoded token costs the emulator about a third of what a whole prefill window does.
_EMULATOR_WINDOWS = 2
_DECODED_ON_EMULATOR = 2


def load_for_scoring(loader: Loader, place: Place) -> Loaded:
    """Open the graphs that generation needs, and the head for a whole window if there is one for this place."""
    names = settings_of(loader.bundle).components_to_run(drafts=True, photos=False)
    if WINDOW_HEAD in loader.manifest.components and place != "device":
        names.append(WINDOW_HEAD)
    return loader.load(place, names)


def decoded_per_window(settings: DecoderSettings, place: Place) -> int:
    if place == "emulator":
        return _DECODED_ON_EMULATOR
    return max(settings.prefill_length // 8, 1)


def score_predictions(loader: Loader, place: Place, options: VerifyOptions) -> Score:
    bundle = loader.bundle
    settings = settings_of(bundle)
    bundle.check_files("host")
    tokenizer = Tokenizer.from_bundle(bundle.folder, settings.vocab_size)
    text = None if options.text is None else Path(options.text)
    passages = _passages(text, tokenizer, settings.context_length, options.tokens or _usual_tokens(settings, place))
    if not passages:
        raise InputError(f"{text} is too short to predict anything from.", "give a few pages of text")

    source = open_reference(bundle, settings, options.reference)
    reference = source.reference()
    loaded = load_for_scoring(loader, place)
    decoded = decoded_per_window(settings, place)
    scores = score(static_model(settings, loaded), reference, passages, decoded, source.config.short_factors_end)
    files = loaded.files
    del reference, loaded  # Tracing the loss needs their memory.
    resources.release_memory()
    policy = toolchain_for(chip_of(bundle)).decoder_policy(recipe_of(bundle), source.is_quantized)
    layers = rank_layers(bundle, source, policy, passages, scores)

    overall = scores.overall
    warnings = []
    if options.tokens and overall.tokens < options.tokens:
        warnings.append(f"The text gave {overall.tokens:,} of the {options.tokens:,} tokens asked for.")
    if text and bundle.manifest.calibration.file == text.name:
        warnings.append(f"The bundle was calibrated on a file named {text.name}; other text is a fairer test.")
    judgement = judge(scores, passages, place, bundle.manifest, layers)
    origin = Origin(name=source.source.name, revision=source.source.revision)
    name = text.name if text else BUILT_IN_TEXT
    return replace(decoder_score(name, scores, judgement, origin, files, options.max_kl, layers), warnings=warnings)


def decoder_score(
    text_name: str,
    scores: Scores,
    judgement: Judgement,
    reference: Origin,
    files: Sequence[str],
    max_kl: float | None,
    layers: Sequence[LayerLoss] = (),
) -> Score:
    overall = scores.overall
    passed = None
    if max_kl is not None:
        passed = overall.kl <= max_kl
    details = DecoderScores(
        text=text_name,
        tokens=overall.tokens,
        kl=overall.kl,
        top1=overall.top1,
        perplexity=scores.perplexity,
        reference_perplexity=scores.reference_perplexity,
        graphs=scores.by_graph,
        max_kl=max_kl,
        layers=tuple(layers),
    )
    return Score(judgement, details, [reference], files, overall.tokens, _recorded(details), passed)


def _usual_tokens(settings: DecoderSettings, place: Place) -> int:
    if place != "emulator":
        return DEFAULT_TOKENS
    turn = settings.prefill_length + decoded_per_window(settings, place) + settings.draft_length
    return _EMULATOR_WINDOWS * turn


def _recorded(details: DecoderScores) -> dict[str, object]:
    names = ["text", "tokens", "top1", "reference_perplexity"]
    if math.isfinite(details.kl):  # JSON has no NaN.
        names += ["kl", "perplexity"]
    return {name: getattr(details, name) for name in names}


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


def open_reference(bundle: Bundle, settings: DecoderSettings, reference: PathLike | None) -> LlmSource:
    if reference is None:
        source = _open_own_source(bundle, settings)
    else:
        source = open_llm(reference)
    if source.config.max_positions < settings.context_length:
        raise InputError(f"{source.source.name} has fewer positions than the bundle's context.", NAME_THE_REFERENCE)
    if source.config.vocab_size != settings.vocab_size:
        raise InputError(
            f"{source.source.name} has {source.config.vocab_size:,} tokens in its vocabulary, "
            f"and the bundle has {settings.vocab_size:,}.",
            NAME_THE_REFERENCE,
        )
    return source


def _open_own_source(bundle: Bundle, settings: DecoderSettings) -> LlmSource:
    origin = bundle.manifest.source
    require_source(origin.name, origin.revision)
    recipe = recipe_of(bundle)
    has_local_adapter = recipe.adapter is not None and recipe.adapter_revision is None
    if has_local_adapter and not Path(str(recipe.adapter)).is_dir():
        raise InputError(
            f"the bundle was built with the adapter {recipe.adapter}, which is not there now.", NAME_THE_REFERENCE
        )
    source = open_llm(origin.name, origin.revision, recipe.adapter, recipe.adapter_revision)
    if origin.revision is None or has_local_adapter:
        _refuse_changed_files(origin, settings, source)
    return source


def _refuse_changed_files(origin: Origin, settings: DecoderSettings, source: LlmSource) -> None:
    """The source's hash covers the model and its adapter. The adapter's own tells which of them has changed."""
    sha256 = sha256_of_all(source.model_files())
    adapter = adapter_of(source)
    if adapter and origin.sha256 not in (None, sha256) and settings.adapter_sha256 != adapter.sha256():
        changed = f"the adapter, {adapter.source.name},"
        if settings.adapter_sha256 is None:
            changed = f"the source, {origin.name}, or {changed}"
        raise InputError(
            f"{changed} has changed since the bundle was built from it.",
            "build the bundle again, or name the merged model to hold it to with --reference",
        )
    refuse_changed_source(origin, sha256)
