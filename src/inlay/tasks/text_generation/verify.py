"""Hold a decoder's predictions on a text to those of the float model that it came from."""

from pathlib import Path

import numpy as np

from inlay.backends.loader import Loaded, Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Origin, Verification
from inlay.errors import InputError
from inlay.files import PathLike, sha256_of_all
from inlay.load.llm import LlmSource, open_llm
from inlay.models.tokenizer import Tokenizer
from inlay.results import Place, VerifyResult
from inlay.tasks.text_generation.corpus import first_tokens, read_plain_text
from inlay.tasks.text_generation.runner import static_model
from inlay.tasks.text_generation.scoring import Scores, cut_passages, score
from inlay.tasks.text_generation.settings import WINDOW_HEAD, DecoderSettings, settings_of
from inlay.tasks.tools import VerifyOptions, recipe_of, record_of, refuse_changed_source
from inlay.verdicts import Judgement

DEFAULT_TOKENS = 2048
MAX_TOKENS = 262_144
# A decoded token costs the emulator about a third of what a whole prefill window does.
_EMULATOR_WINDOWS = 2
_DECODED_ON_EMULATOR = 2
# At the first, a small model's perplexity is about a quarter higher. At the second it has more than doubled.
_GOOD_KL = 0.2
_DOUBTFUL_KL = 1.0
_FEWEST_TOKENS = 32
_FEWEST_DISTINCT_TOKENS = 8
_FEWEST_IN_A_GRAPH = 16


def load_for_scoring(loader: Loader, place: Place) -> Loaded:
    """Open the graphs that generation needs, and the head for a whole window if there is one for this place."""
    has_head = WINDOW_HEAD in loader.manifest.components and place != "device"
    return loader.load(place, [*settings_of(loader.bundle).components_to_run(drafts=True), *[WINDOW_HEAD] * has_head])


def verify_predictions(loader: Loader, place: Place, options: VerifyOptions) -> tuple[VerifyResult, Verification]:
    bundle = loader.bundle
    settings = settings_of(bundle)
    _check_options(bundle, options)
    decoded = _DECODED_ON_EMULATOR if place == "emulator" else max(settings.prefill_length // 8, 1)
    turn = settings.prefill_length + decoded + settings.draft_length
    usual = _EMULATOR_WINDOWS * turn if place == "emulator" else DEFAULT_TOKENS
    wanted = options.tokens or usual

    bundle.check_files("host")
    tokenizer = Tokenizer(bundle.folder, settings.vocab_size)
    text = None if options.text is None else Path(options.text)
    ids = first_tokens(tokenizer, read_plain_text(text), wanted + 1)
    passages = cut_passages(ids, tokenizer.opening, settings.context_length, wanted)
    if not passages:
        raise InputError(f"{text} is too short to predict anything from.", "give a few pages of text")
    source = _open_source(bundle, settings, options.reference)
    reference = source.reference()
    loaded = load_for_scoring(loader, place)
    short = source.config.short_factors_end
    scores = score(static_model(settings, loaded), reference, passages, decoded, short)

    warnings = []
    if options.tokens and scores.overall.tokens < options.tokens:
        warnings.append(f"The text gave {scores.overall.tokens:,} of the {options.tokens:,} tokens asked for.")
    if text and bundle.manifest.calibration.file == text.name:
        warnings.append(f"The bundle was calibrated on a file named {text.name}; other text is a fairer test.")
    if short and settings.context_length > short:
        later = f", and {scores.by_factors['long'].kl:.4f} after them" if "long" in scores.by_factors else ""
        warnings.append(
            f"The bundle always uses LongRoPE's long factors, and the original uses its short ones for the first "
            f"{short:,} tokens. KL is {scores.by_factors['short'].kl:.4f} on those{later}. "
            f"For shorter texts, build with --context-length {short} or less."
        )
    judgement = _judge(scores, len(set(ids)), place, _advice(bundle.manifest))
    result = VerifyResult(
        ran_on=place,
        ran=loader.describe(place),
        files=loaded.files,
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
    )
    origin = Origin(name=source.source.name, revision=source.source.revision)
    return result, record_of(result, origin, "text", "tokens", "kl", "top1", "perplexity", "reference_perplexity")


def _advice(manifest: Manifest) -> str:
    """Only the options that could still be raised."""
    options = ["a higher --precision"] if manifest.precision == "w4a16" else []
    options += ["more --bits-per-weight"] if manifest.bits_per_weight else []
    return f"Try {', or '.join([*options, '--calibration text like your own'])}."


def _judge(scores: Scores, distinct_tokens: int, place: Place, advice: str) -> Judgement:
    """Each graph is judged by itself too, as decode gets only a few of the tokens."""
    graphs = {f" in {name}": each for name, each in scores.by_graph.items() if each.tokens >= _FEWEST_IN_A_GRAPH}
    where, agreement = max(
        {"": scores.overall, **graphs}.items(), key=lambda item: np.nan_to_num(item[1].kl, nan=np.inf)
    )
    found = f"KL is {agreement.kl:.4f}{where}, over {agreement.tokens:,} tokens"
    if not agreement.kl <= _DOUBTFUL_KL:
        return Judgement("wrong", f"{found}: the bundle predicts other text than the model. {advice}", place)
    if scores.overall.tokens < _FEWEST_TOKENS or distinct_tokens < _FEWEST_DISTINCT_TOKENS:
        return Judgement("unchecked", "The text is too short, or varies too little. Verify on a few pages.", place)
    if agreement.kl > _GOOD_KL:
        return Judgement("doubtful", f"{found}, and answers will be noticeably worse. {advice}", place)
    return Judgement("good", f"{found}, which is within {_GOOD_KL:g}.", place)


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
        refuse_changed_source(origin, sha256_of_all(source.model_files()))
    if source.config.max_positions < settings.context_length:
        raise InputError(f"{source.source.name} has fewer positions than the bundle's context.", next_step)
    if source.config.vocab_size != settings.vocab_size:
        raise InputError(
            f"{source.source.name} has {source.config.vocab_size:,} tokens in its vocabulary, "
            f"and the bundle has {settings.vocab_size:,}.",
            next_step,
        )
    return source
