"""What becomes of the decoder's tokens. The decoder here follows a script, so nothing is proved of a model."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from inlay import InputError
from inlay.load.media.audio import Recording
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from inlay.tasklib.modalities.sound.reader import find_recordings
from inlay.tasklib.modalities.sound.subtitles import FORMATS
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.true_transcripts import true_transcripts
from inlay.tasks.speech.word_errors import Errors, judge_words, words_of
from tests.support import tiny_whisper
from tests.support.tiny_whisper import END, FIRST_TIME, GERMAN, NO_SPEECH, RATE, TRANSCRIBE, babble


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    opened = open_whisper(find_pretrained(str(tiny_whisper.write_model(tmp_path_factory.mktemp("whisper"))), None))
    return float_model(opened, opened.weights())


def scripted(model, *windows, no_speech=-9):
    """A model that writes these for its windows in turn: times as numbers, and text. `fed` gets its tokens."""
    scripts = iter(windows)
    script = []
    fed = []

    def encoder(inputs):
        parts = (
            [*each.encode()] if isinstance(each, str) else [FIRST_TIME + round(each * 50)] for each in next(scripts)
        )
        script[:] = [GERMAN, TRANSCRIBE, *(token for part in parts for token in part), END]
        return model.encoder(inputs)

    def decoder(inputs):
        fed.append(inputs["token"].item())
        logits = np.full(tiny_whisper.SIZES["vocab_size"], -30, np.float32)
        logits[script[inputs["position"].item()]] = 0
        logits[NO_SPEECH] = no_speech
        return model.decoder(inputs) | {"logits": logits}

    return replace(model, encoder=encoder, decoder=decoder), fed


def transcript(model, sound, language=None):
    return Transcription(model, Recording(sound, RATE), language).finish()


def spans(result):
    return [(each["start"], each["end"], each["text"]) for each in result["segments"]]


def test_segments_have_times_and_the_language_is_detected_or_given(whisper):
    model, fed = scripted(whisper, *[[0.2, " Grüß", 1.0, 1.5, " dich", 3.9]] * 2)
    result = transcript(model, babble(3))
    assert spans(result) == [(0.2, 1.0, " Grüß"), (1.5, 3.0, " dich")]
    assert (result["text"], result["language"], result["duration"], fed[1]) == ("Grüß dich", "de", 3, GERMAN)
    fed.clear()
    assert (transcript(model, babble(3), "en")["language"], fed[1]) == ("en", tiny_whisper.ENGLISH)


@pytest.mark.parametrize("unfinished", [[1.5], [1.5, " tw"], [1.5, " two and more than the cache can hold"]], ids=str)
def test_what_the_model_leaves_unfinished_is_read_again_and_not_doubled(whisper, unfinished):
    model, _ = scripted(whisper, [0, " one", 1.5, *unfinished], [0, " two", 2])
    assert spans(transcript(model, babble(3.8))) == [(0, 1.5, " one"), (1.5, 3.5, " two")]


def test_each_segment_says_how_its_window_was_decoded(whisper):
    model, _ = scripted(whisper, [0, " one", 0.5, 0.5, " two", 1.5, 1.5], [0, " three", 2], no_speech=-2)
    transcription = Transcription(model, Recording(babble(3.8), RATE), None)
    transcription.finish()
    details = transcription.details
    assert [(bytes(entry["tokens"]), entry["seek"]) for entry in details] == [
        (b" one", 0),
        (b" two", 0),
        (b" three", 150),
    ]
    assert details[0]["compression_ratio"] == len("one two") / len(zlib.compress(b"one two"))
    assert details[0]["no_speech_prob"] == pytest.approx(np.exp(-2) / (1 + np.exp(-2)))
    assert details[0]["temperature"] == 0


def test_a_lone_unfinished_segment_is_kept(whisper):
    assert spans(transcript(scripted(whisper, [0, " one"])[0], babble(3))) == [(0, 3, " one")]


def test_a_decoder_that_repeats_itself_is_stopped_and_the_result_says_so(whisper):
    model, fed = scripted(whisper, [0, "so" + " no" * 50])
    result = transcript(replace(model, settings=model.settings.changed(context_length=32)), babble(3))
    assert (result["text"], result["repeated_at"]) == ("so no", [3])
    assert len(fed) < 3 * 29
    assert transcript(scripted(whisper, [0, " no no no", 1])[0], babble(3))["text"] == "no no no"


@pytest.mark.parametrize("first_try", [[0, " more than the cache can hold, and no time"], [0, " no" * 50]], ids=len)
def test_a_window_whose_rest_would_be_lost_is_read_again_in_halves(first_try, tmp_path):
    opened = open_whisper(find_pretrained(str(tiny_whisper.write_model(tmp_path, max_source_positions=500)), None))
    model, _ = scripted(float_model(opened, opened.weights()), first_try, [0, " one", 2], [0, " two", 2])
    result = transcript(model, babble(9))
    assert (result["text"], result["repeated_at"]) == ("one two", [])
    assert 3 <= result["segments"][1]["start"] <= 4.5


def test_speech_after_a_gap_has_its_own_time(whisper):
    model, _ = scripted(whisper, [0, " one", 0.6], [0, " two", 1])
    sound = np.concatenate([babble(0.6), np.zeros(RATE * 12 // 5, np.float32), babble(0.9)])
    assert [(start, text) for start, _, text in spans(transcript(model, sound))] == [(0, " one"), (3, " two")]


def test_silence_gives_no_text_and_costs_no_run(whisper):
    model, fed = scripted(whisper, [0, " you", 1], no_speech=3)
    assert (transcript(model, np.zeros(9 * RATE))["text"], fed) == ("", [])
    result = transcript(model, babble(3))
    assert (result["text"], result["language"], len(fed)) == ("", None, 3)


def test_cancelling_ends_it_before_the_next_step(whisper):
    model, fed = scripted(whisper, [0, " a long sentence", 1])

    def decoder(inputs):
        if len(fed) == 5:
            transcription.cancel()
        return model.decoder(inputs)

    transcription = Transcription(replace(model, decoder=decoder), Recording(babble(9), RATE), None)
    assert (list(transcription), len(fed)) == ([], 6)


def test_subtitles_keep_text_as_text():
    segments = [{"start": 0.5, "end": 3661.02, "text": " <i>a</i> &\n\n1 --> b"}]
    assert (
        FORMATS["srt"]({"segments": segments})
        == "1\n00:00:00,500 --> 01:01:01,020\n\u2039i\u203aa\u2039/i\u203a & 1 --\u203a b\n\n"
    )
    assert (
        FORMATS["vtt"]({"segments": segments})
        == "WEBVTT\n\n00:00:00.500 --> 01:01:01.020\n&lt;i&gt;a&lt;/i&gt; &amp; 1 --&gt; b\n\n"
    )


def test_the_word_error_rate():
    assert words_of("Well-known, isn\u2019t IT? 你好 नमस्ते") == ["well", "known", "isnt", "it", "你", "好", "नमस्ते"]
    assert Errors.of([("a x c d e", "A, b c e."), ("", "f")]) == Errors(3, 5)
    verdicts = {
        (0, 4): "unchecked",
        (1, 5): "good",
        (6, 100): "good",
        (7, 100): "doubtful",
        (26, 100): "wrong",
        (9, 0): "wrong",
    }
    assert {key: judge_words(Errors(*key), "cpu").verdict for key in verdicts} == verdicts
    # Words that both get wrong are not the bundle's fault.
    assert judge_words(Errors(2, 100), "cpu", (Errors(20, 50), Errors(19, 50))).verdict == "good"
    assert judge_words(Errors(5, 500), "cpu", (Errors(5, 50), Errors(0, 50))).verdict == "doubtful"


def test_true_transcripts_as_people_keep_them(tmp_path):
    for name in ("a.wav", "sub/b.WAV", "c d.wav", "e.wav", "f.wav"):
        tiny_whisper.write_wav(tmp_path / name, babble(0.1))
    (tmp_path / "transcripts.tsv").write_text("file\ttext\r\na one two\r\n\r\nsub\\b.WAV\tthree\r\nc d\tfour", "utf-16")
    (tmp_path / "e.txt").write_text("five")
    (tmp_path / "notes.md").touch()
    found = find_recordings(tmp_path)
    texts = {found.name_of(file): text for file, text in true_transcripts(found, None).items()}
    assert texts == {"a.wav": "one two", "sub/b.WAV": "three", "c d.wav": "four", "e.wav": "five"}
    assert found.notes == [f'Left out of {tmp_path.name}, as no recordings: "notes.md".']


def test_a_third_column_is_not_taken_for_words(tmp_path):
    tiny_whisper.write_wav(tmp_path / "a.wav", babble(1))
    (tmp_path / "transcripts.tsv").write_text("a.wav\tone two\tspeaker 7\n")
    with pytest.raises(InputError, match="more than two columns"):
        true_transcripts(find_recordings(tmp_path), None)


def truths_in(folder, names, listings):
    for name in names:
        tiny_whisper.write_wav(folder / name, babble(0.1))
    for name, content in listings.items():
        (folder / name).write_text(content, "utf-8")
    found = find_recordings(folder)
    return {found.name_of(file): text for file, text in true_transcripts(found, None).items()}


@pytest.mark.parametrize(
    "listings",
    [
        {"transcripts.tsv": "a/x.wav\tone\nb/x\ttwo\n"},
        {"transcripts.tsv": "clips/A/X.WAV\tone\n./b/x.wav\ttwo\nother/a/x.wav\tthree\n"},
        {"a/transcripts.tsv": "x.wav\tone\n", "b/transcripts.tsv": "x.wav\ttwo\n"},
    ],
    ids=["by folder", "from the folder above", "a listing in each"],
)
def test_one_name_in_two_folders_has_two_transcripts(listings, tmp_path):
    assert truths_in(tmp_path / "clips", ["a/x.wav", "b/x.wav"], listings) == {"a/x.wav": "one", "b/x.wav": "two"}


def test_a_name_is_first_the_file_beside_the_listing_however_its_accents_are_spelled(tmp_path):
    names = ["e\u0301.wav", "sub/e\u0301.wav"]
    assert truths_in(tmp_path, names, {"transcripts.tsv": "\u00e9.wav\tone\n"}) == {names[0]: "one"}


@pytest.mark.parametrize(
    ("listing", "words"),
    [
        ("x.wav\tone\nx.wav\ttwo\n", '"x.wav" in line 1 .* may be a/x.wav or b/x.wav'),
        ("a/x.wav\tone\na/x\ttwo\n", "line 2 .* another transcript than line 1"),
        ("a/x.wav\nb/x.wav\n", "no transcripts"),
        ("y.wav\tone\n", "no line of"),
        ("a/x.wav,one\n", "no line of"),
    ],
)
def test_a_listing_that_is_ambiguous_or_names_no_recording_is_refused(listing, words, tmp_path):
    with pytest.raises(InputError, match=words):
        truths_in(tmp_path, ["a/x.wav", "b/x.wav"], {"transcripts.tsv": listing})


def test_a_single_recording_need_not_be_in_the_listing_of_its_neighbours(tmp_path):
    truths_in(tmp_path, ["a.wav", "b.wav"], {"transcripts.tsv": "a.wav\tone\n"})
    assert true_transcripts(find_recordings(tmp_path / "a.wav"), None) == {tmp_path / "a.wav": "one"}
    assert true_transcripts(find_recordings(tmp_path / "b.wav"), None) == {}


def test_speech_after_a_long_silence_has_its_own_time(whisper):
    hiss = np.random.default_rng(0).normal(0, 1e-3, 10 * RATE).astype(np.float32)
    ((start, _, _),) = spans(transcript(scripted(whisper, [0, " one", 1])[0], np.concatenate([hiss, babble(2)])))
    assert 9.3 < start < 10
