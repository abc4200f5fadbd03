"""Hold a language model's bundle to the float model that it came from."""

from __future__ import annotations

import os
from pathlib import Path

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin, Verification
from inlay.errors import InputError
from inlay.llm.corpus import first_tokens, read_plain_text
from inlay.llm.scoring import cut_passages, score
from inlay.llm.tokenizer import Tokenizer
from inlay.load.llm import LlmSource, open_llm
from inlay.results import VerifyResult
from inlay.runtime.loading import On, choose_place, load_model, what_runs

DEFAULT_TOKENS = 2048
MAX_TOKENS = 262_144
# A decoded token costs the emulator about a third of what a whole prefill window does.
_EMULATOR_WINDOWS = 2
_DECODED_ON_EMULATOR = 2


def verify_llm(
    opened: Bundle,
    text: str | os.PathLike[str] | None,
    tokens: int | None,
    reference: str | os.PathLike[str] | None,
    on: On,
    max_kl: float | None,
) -> VerifyResult:
    """Score the bundle's predictions on a text file, through prefill and decode."""
    llm = opened.manifest.llm
    if tokens is not None and (not isinstance(tokens, int) or not 1 <= tokens <= MAX_TOKENS):
        raise InputError(f"cannot verify on {tokens!r} tokens.", f"choose a number from 1 to {MAX_TOKENS:,}")
    if max_kl is not None and not 0 <= max_kl < float("inf"):
        raise InputError(f"the KL limit is {max_kl}.", "give a number, 0 or more")
    place = choose_place(opened, on)
    decoded = _DECODED_ON_EMULATOR if place == "emulator" else max(llm.prefill_length // 8, 1)
    wanted = tokens or (_EMULATOR_WINDOWS * (llm.prefill_length + decoded) if place == "emulator" else DEFAULT_TOKENS)

    opened.check_files("host")
    tokenizer, text_name = Tokenizer(opened.folder), "the built-in text" if text is None else Path(text).name
    ids = first_tokens(tokenizer, read_plain_text(None if text is None else Path(text)), wanted + 1)
    passages = cut_passages(ids, tokenizer.opening, llm.context_length, wanted)
    if not passages:
        raise InputError(f"{text} is too short to predict anything from.", "give a few pages of text")
    source = _open_reference(opened, reference)
    original = source.reference(llm.context_length)
    loaded = load_model(opened, place, for_scoring=True)
    scores = score(loaded.model, original, passages, decoded)

    verification = Verification(
        ran_on=place,
        ran=what_runs(opened, place),
        files=loaded.files,
        reference=Origin(name=source.source.name, revision=source.source.revision),
        text=text_name,
        tokens=scores.overall.tokens,
        kl=scores.overall.kl,
        top1=scores.overall.top1,
        perplexity=scores.perplexity,
        reference_perplexity=scores.reference_perplexity,
    )
    warnings = []
    if tokens and verification.tokens < tokens:
        warnings.append(f"The text gave {verification.tokens:,} of the {tokens:,} tokens asked for.")
    if opened.manifest.calibration.file == text_name:
        warnings.append(f"The bundle was calibrated on a file named {text_name}; other text is a fairer test.")
    try:
        opened.record(verification)
    except InputError as error:
        warnings.append(f"The result is not recorded in the bundle: {error.cause}")
    return VerifyResult(
        **verification.model_dump(exclude={"reference", "stale"}),
        reference=source.source.name,
        graphs=scores.by_graph,
        max_kl=max_kl,
        passed=None if max_kl is None else verification.kl <= max_kl,
        warnings=tuple(warnings),
    )


def _open_reference(bundle: Bundle, reference: str | os.PathLike[str] | None) -> LlmSource:
    origin, llm = bundle.manifest.source, bundle.manifest.llm
    next_step = "name the float model with --reference"
    if reference is None and origin.revision is None and not Path(origin.name).is_dir():
        raise InputError(f"the bundle was built from {origin.name}, which is not there now.", next_step)
    source = open_llm(origin.name, origin.revision) if reference is None else open_llm(reference)
    if source.config.rope.max_positions < llm.context_length:
        raise InputError(f"{source.source.name} has fewer positions than the bundle's context.", next_step)
    if source.config.vocab_size != llm.vocab_size:
        raise InputError(
            f"{source.source.name} has {source.config.vocab_size:,} tokens in its vocabulary, "
            f"and the bundle has {llm.vocab_size:,}.",
            next_step,
        )
    return source
