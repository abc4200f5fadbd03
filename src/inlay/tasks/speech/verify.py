"""Hold a bundle's transcripts to the float model's, and to the true ones."""

import os
from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.loader import Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin, Verification
from inlay.errors import InputError
from inlay.load.media.audio import Recording, every_track
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import Whisper, open_whisper
from inlay.models.whisper.features import RATE
from inlay.results import Difference, NetworkVerifyResult, Place, TaskScore, WordErrorRates
from inlay.tasklib.modalities.sound.reader import Recordings, find_recordings
from inlay.tasklib.networks.verify import seen_before
from inlay.tasklib.tools import VerifyOptions, recipe_of, record_of, refuse_changed_source
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.runner import loaded_model
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.true_transcripts import true_transcripts
from inlay.tasks.speech.word_errors import METRIC, Errors, judge_words

_DIFFERENCES = 8


def verify_speech(loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
    bundle = loader.bundle
    if (options.tokens, options.max_kl, options.min_sqnr) != (None, None, None):
        raise InputError(
            f"{bundle.folder} holds a speech model, which is verified by its words.",
            "use --input, and --text for true transcripts",
        )
    data = options.input or next((each for each in recipe_of(bundle).calibration if Path(each).exists()), None)
    if data is None:
        raise InputError("a speech model is verified on recordings.", "add --input with one, or with a folder of them")
    found = find_recordings(os.fspath(data))
    truths = true_transcripts(found, Path(options.text) if options.text else None)
    tracks_of_files = [every_track(file, RATE) for file in found.sources]
    whisper, source = _open_source(bundle, options)

    loaded = loader.load(place)
    ours = loaded_model(bundle, loaded)
    original = float_model(whisper, whisper.weights())
    texts = []
    with progress.step("compare", len(tracks_of_files)) as advance:
        for tracks in tracks_of_files:
            texts.append((_text_of(ours, tracks), _text_of(original, tracks)))
            advance(1)

    errors = Errors.of(texts)
    known = [(pair, truths[file]) for file, pair in zip(found.sources, texts, strict=True) if file in truths]
    ours_true, float_true = (Errors.of((pair[side], truth) for pair, truth in known) for side in (0, 1))
    judgement = judge_words(errors, place, (ours_true, float_true))
    notes = [*seen_before(bundle, data), *found.notes]
    if 0 < len(known) < len(texts):
        notes.append(f"Only {len(known):,} of the {len(texts):,} recordings have a true transcript.")
    result = NetworkVerifyResult(
        ran_on=place,
        ran=loader.describe(place),
        files=loaded.files,
        reference=source.name,
        data=found.name,
        samples=len(texts),
        outputs=(),
        layers=(),
        layers_ran_on=place,
        min_sqnr=None,
        passed=None,
        warnings=tuple(notes),
        verdict=judgement.verdict,
        verdict_reason=judgement.reason,
        task=TaskScore(bundle.manifest.task.name, METRIC, errors.rate),
        differences=_largest_differences(found, texts),
        word_errors=WordErrorRates(errors.words, errors.rate, ours_true.words, ours_true.rate, float_true.rate),
    )
    return result, record_of(result, source, "data", "samples", "word_errors")


def _text_of(model: SpeechModel, tracks: Sequence[Recording]) -> str:
    """The transcripts of a file's sound tracks, one after another."""
    language = model.settings.tokens.checked_language(None)
    return " ".join(Transcription(model, track, language).finish()["text"] for track in tracks)


def _open_source(bundle: Bundle, options: VerifyOptions) -> tuple[Whisper, Origin]:
    stored = bundle.manifest.source
    name, revision = (os.fspath(options.reference), None) if options.reference else (stored.name, stored.revision)
    next_step = "name the float model with --reference"
    if not options.reference and not revision and not Path(name).exists():
        raise InputError(f"the bundle was built from {name}, which is not there now.", next_step)
    if (model := find_pretrained(name, revision)) is None or not model.is_whisper:
        raise InputError(f"{name} is not a Whisper model.", next_step)
    whisper = open_whisper(model)
    if not whisper.tokens.has_the_vocabulary_of(settings_of(bundle).tokens):
        raise InputError(f"{name} does not have the bundle's tokens.", next_step)
    source = Origin(name=model.name, revision=model.source.revision, sha256=whisper.sha256())
    if not options.reference:
        refuse_changed_source(stored, source.sha256)
    return whisper, source


def _largest_differences(found: Recordings, texts: Sequence[tuple[str, str]]) -> tuple[Difference, ...]:
    scored = ((Errors.of([pair]), file, pair) for file, pair in zip(found.sources, texts, strict=True))
    differing = sorted((each for each in scored if each[0].count), key=lambda each: -each[0].count)
    return tuple(
        Difference(found.name_of(file), *pair, None if errors.rate is None else max(1 - errors.rate, 0))
        for errors, file, pair in differing[:_DIFFERENCES]
    )
