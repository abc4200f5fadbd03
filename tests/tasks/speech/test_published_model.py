"""The published whisper-tiny, in float, on real recordings. These are skipped without the hub or the recordings."""

import numpy as np
import pytest

from inlay import InlayError
from inlay.load.media.audio import Recording
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from inlay.tasklib.modalities.sound.reader import find_recordings
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.true_transcripts import true_transcripts
from inlay.tasks.speech.word_errors import Errors
from tests.support.lazy import LazyModule
from tests.support.places import SHARED
from tests.support.tiny_whisper import RATE

transformers = LazyModule("transformers")
FOLDER = SHARED / "data/speech"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER.is_dir(), reason="the recordings are not beside the checkout"),
]


@pytest.fixture(scope="module")
def model():
    try:
        whisper = open_whisper(find_pretrained("openai/whisper-tiny", None))
    except InlayError as error:
        pytest.skip(f"the hub does not give the model: {error}")
    return float_model(whisper, whisper.weights())


@pytest.fixture(scope="module")
def text_of(model):
    return lambda sound: Transcription(model, Recording(sound, RATE), None).finish()["text"]


def test_joining_recordings_loses_and_doubles_no_words(text_of):
    truth = true_transcripts(find_recordings(FOLDER), None)
    files = sorted(FOLDER.glob("austen-*.wav"))
    apart = Errors.of((text_of(file), truth[file]) for file in files)
    assert apart.rate < 0.12
    sound = np.concatenate([block for file in files * 3 for block in Recording(file, RATE).blocks()])
    assert len(sound) > 2 * 30 * RATE
    joined = Errors.of([(text_of(sound), " ".join(truth[file] for file in files * 3))])
    assert joined.rate <= apart.rate + 0.02


def test_a_prompt_gives_the_words_of_transformers(model, text_of):
    prompt = " Mr. Jon Dashwoode, Élinor. "
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    library = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt")
    assert model.prompt_tokens(prompt) == prompt_ids.tolist()
    sound = np.concatenate(list(Recording(FOLDER / "austen-0870.wav", RATE).blocks()))
    features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
    (tokens,) = library.generate(features, prompt_ids=prompt_ids, return_timestamps=True)
    ours = Transcription(model, Recording(sound, RATE), None, prompt=model.prompt_tokens(prompt)).finish()["text"]
    assert ours == processor.decode(tokens, skip_special_tokens=True).strip() != text_of(sound)


def test_sounds_that_are_no_speech_give_no_text(text_of):
    random = np.random.default_rng(0)
    time = np.arange(10 * RATE) / RATE
    rumble = random.normal(size=len(time)).cumsum() / 2000
    clicks = 0.9 * (random.random(len(time)) < 1e-4)
    beeps = 0.3 * np.sin(2 * np.pi * 880 * time) * (time % 1 < 0.2)
    assert list(map(text_of, (rumble, clicks, beeps))) == [""] * 3
