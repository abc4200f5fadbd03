"""Hold a bundle's transcripts to the float model's, and to the true ones."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.loader import Loader
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.load.media.audio import Recording, every_track
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import Whisper, open_whisper
from inlay.models.whisper.features import RATE
from inlay.results import Place
from inlay.task_results import Difference, SpeechScores, TaskScore, WordErrorRates
from inlay.tasklib.modalities.sound.reader import Recordings, find_recordings
from inlay.tasklib.recipes import calibration_still_there, seen_before
from inlay.tasklib.scores import NAME_THE_REFERENCE, Score, VerifyOptions, refuse_changed_source, require_source
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.runner import loaded_model
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.true_transcripts import true_transcripts
from inlay.tasks.speech.word_errors import METRIC, Errors, judge_words

_DIFFERENCES = 8


def score_transcripts(loader: Loader, place: Place, options: VerifyOptions) -> Score:
    bundle = loader.bundle
    data = options.input or _calibration_data(bundle)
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

    ours_and_truth = []
    float_and_truth = []
    for file, (our_text, float_text) in zip(found.sources, texts, strict=True):
        if file in truths:
            ours_and_truth.append((our_text, truths[file]))
            float_and_truth.append((float_text, truths[file]))
    errors = Errors.of(texts)
    our_errors = Errors.of(ours_and_truth)
    float_errors = Errors.of(float_and_truth)

    warnings = [*seen_before(bundle, data), *found.notes]
    if 0 < len(ours_and_truth) < len(texts):
        warnings.append(f"Only {len(ours_and_truth):,} of the {len(texts):,} recordings have a true transcript.")
    rates = WordErrorRates(errors.words, errors.rate, our_errors.words, our_errors.rate, float_errors.rate)
    task_score = TaskScore(bundle.manifest.task.name, METRIC, errors.rate)
    judgement = judge_words(errors, place, (our_errors, float_errors))
    return Score(
        judgement=dataclasses.replace(judgement, metric=METRIC, value=errors.rate),
        details=SpeechScores(found.name, len(texts), task_score, _largest_differences(found, texts), rates),
        references=[source],
        files=loaded.files,
        count=len(texts),
        recorded={"data": found.name, "samples": len(texts), "word_errors": dataclasses.asdict(rates)},
        warnings=warnings,
    )


def _calibration_data(bundle: Bundle) -> str:
    calibration = calibration_still_there(bundle)
    if not calibration:
        raise InputError("a speech model is verified on recordings.", "add --input with one, or with a folder of them")
    return calibration[0]


def _text_of(model: SpeechModel, tracks: Sequence[Recording]) -> str:
    """The transcripts of a file's sound tracks, one after another."""
    language = model.settings.tokens.checked_language(None)
    return " ".join(Transcription(model, track, language).finish()["text"] for track in tracks)


def _open_source(bundle: Bundle, options: VerifyOptions) -> tuple[Whisper, Origin]:
    stored = bundle.manifest.source
    if options.reference:
        name = os.fspath(options.reference)
        model = find_pretrained(name, None)
    else:
        name = stored.name
        require_source(name, stored.revision)
        model = find_pretrained(name, stored.revision)
    if model is None or not model.is_whisper:
        raise InputError(f"{name} is not a Whisper model.", NAME_THE_REFERENCE)
    whisper = open_whisper(model)
    if not whisper.tokens.has_the_vocabulary_of(settings_of(bundle).tokens):
        raise InputError(f"{name} does not have the bundle's tokens.", NAME_THE_REFERENCE)
    source = Origin(name=model.name, revision=model.source.revision, sha256=whisper.sha256())
    if not options.reference:
        refuse_changed_source(stored, source.sha256)
    return whisper, source


def _largest_differences(found: Recordings, texts: Sequence[tuple[str, str]]) -> tuple[Difference, ...]:
    differing = []
    for file, (ours, expected) in zip(found.sources, texts, strict=True):
        errors = Errors.of([(ours, expected)])
        if not errors.count:
            continue
        agreement = None
        if errors.rate is not None:
            agreement = max(1 - errors.rate, 0)
        differing.append((errors.count, Difference(found.name_of(file), ours, expected, agreement)))
    differing.sort(key=lambda counted: -counted[0])
    return tuple(difference for _, difference in differing[:_DIFFERENCES])
