"""A caller's prompt, on a tiny random Whisper in float."""

from dataclasses import replace

import numpy as np
import pytest

from inlay import InputError
from inlay.load.media.audio import Recording
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from inlay.tasks.speech import calibration
from inlay.tasks.speech.decoding import decode_window
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.transcription import Transcription
from tests.support import tiny_whisper
from tests.support.tiny_whisper import END, GERMAN, NO_LETTERS, RATE, START, TRANSCRIBE, babble, forced_logits


def model_in(folder, **options):
    whisper = open_whisper(find_pretrained(str(tiny_whisper.write_model(folder, **options)), None))
    return float_model(whisper, whisper.weights())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_in(tmp_path_factory.mktemp("whisper"), suppressed=NO_LETTERS, takes_prompts=True)


def test_it_goes_before_the_opening_of_every_window(model):
    windows = []

    def encoder(inputs):
        windows.append([])
        return model.encoder(inputs)

    def decoder(inputs):
        windows[-1].append((inputs["position"].item(), inputs["token"].item()))
        return model.decoder(inputs)

    watched = replace(model, encoder=encoder, decoder=decoder)
    Transcription(watched, Recording(babble(6), RATE), "de", prompt=model.prompt_tokens("\nJon ")).finish()
    opening = [model.tokenizer.id_of("<|startofprev|>"), *b" Jon", START, GERMAN, TRANSCRIBE]
    assert len(windows) > 1
    for fed in windows:
        assert fed[: len(opening) + 1] == [(0, START), *enumerate(opening)]


def test_the_tokens_and_their_probabilities_are_those_of_a_fresh_decoder(model):
    sound = babble(3)
    prompt = model.prompt_tokens("Jon")
    plain = decode_window(model, model.new_sequence(), sound, None)
    prompted = decode_window(model, model.new_sequence(), sound, None, prompt=prompt)
    assert (prompted.language, prompted.no_speech_probability) == (plain.language, plain.no_speech_probability)

    special = model.settings.tokens
    opening = [*prompt, *special.prompt(prompted.language)]
    chosen = [*prompted.tokens, END] if prompted.is_finished else prompted.tokens
    rows = forced_logits(model, sound, [*opening, *chosen[:-1]])[len(opening) - 1 :]
    expected = []
    for count, (row, token) in enumerate(zip(rows, chosen, strict=True)):
        allowed = special.allowed(row, chosen[:count])
        expected.append(allowed[token] - np.logaddexp.reduce(allowed))
    assert prompted.mean_log_probability == pytest.approx(np.mean(expected), abs=1e-4)
    assert prompted.mean_log_probability != pytest.approx(plain.mean_log_probability, abs=1e-4)


def test_calibration_sees_a_prompt_and_the_opening_after_it(model, monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_STEPS", 1)
    samples = calibration.samples_of(model, [babble(3), babble(3, seed=1)], "sounds")["decoder"]
    steps = [(sample["position"].item(), sample["token"].item()) for sample in samples]
    assert (0, model.prompt_mark) in steps
    assert any(token == START and position > 1 for position, token in steps)


def test_a_prompt_that_cannot_be_followed_is_refused(model, tmp_path):
    assert model.prompt_tokens(None) == model.prompt_tokens(" ") == []
    assert len(model.prompt_tokens("a" * 14)) == model.settings.context_length // 2
    for prompt, words in (("a" * 15, "16 tokens long, and the bundle takes 15"), ("a<|de|>", "special"), ([1], "list")):
        with pytest.raises(InputError, match=words):
            model.prompt_tokens(prompt)
    with pytest.raises(InputError, match="takes no prompt"):
        model_in(tmp_path).prompt_tokens("Jon")
