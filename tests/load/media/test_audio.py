"""Recordings as people have them."""

import tracemalloc

import av
import numpy as np
import pytest

from inlay import InputError
from inlay.load.media.audio import Recording
from inlay.tasks.speech.windows import Windows, is_steady
from tests.support.tiny_whisper import RATE, babble, write_wav

SECONDS = 6
FORMS = [
    ("wav", "pcm_u8", 8000, "mono"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("wav", "pcm_s24le", 96000, "stereo"),
    ("wav", "pcm_f32le", 44100, "5.1"),
    ("flac", "flac", 22050, "stereo"),
    ("mp3", "libmp3lame", 44100, "stereo"),
    ("ogg", "libopus", 48000, "mono"),
    ("m4a", "aac", 48000, "stereo"),
    ("webm", "libopus", 48000, "stereo"),
]


def saved(folder, suffix, codec, rate, layout, sound=None, quality=None, **options):
    path = folder / f"a sound, é.{suffix}"
    channels = np.tile(babble(SECONDS, rate=rate) if sound is None else sound, (av.AudioLayout(layout).nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.rate = rate
    frame.pts = 0
    with av.open(str(path), "w", options=options) as container:
        varying = {"flags": "+qscale", "global_quality": str(quality)} if quality else {}
        stream = container.add_stream(codec, rate, varying, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def samples_of(source):
    return np.concatenate(list(Recording(source, RATE).blocks()))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_any_format_rate_depth_and_channel_count_gives_the_same_sound(form, tmp_path):
    path = saved(tmp_path, *form)
    expected = babble(SECONDS)
    ours = samples_of(path)
    assert abs(len(ours) - len(expected)) < RATE // 20
    assert np.square(ours[: len(expected)] - expected[: len(ours)]).sum() < 0.02 * np.square(expected).sum()
    assert np.array_equal(samples_of(path.read_bytes()), ours)
    assert np.array_equal(samples_of(path.rename(tmp_path / "misnamed.wav")), ours)


def test_what_is_too_high_for_the_model_is_filtered_out_and_not_folded_down(tmp_path):
    whistle = np.sin(2 * np.pi * 12000 * np.arange(48000) / 48000).astype(np.float32) / 2
    assert np.abs(samples_of(write_wav(tmp_path / "a.wav", whistle, 48000))[200:-200]).max() < 0.01


def test_a_wav_file_that_was_written_to_a_pipe_is_whole(tmp_path):
    content = bytearray(write_wav(tmp_path / "a.wav", babble(1)).read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    assert len(samples_of(bytes(content))) == RATE


@pytest.mark.parametrize("form", [("mp3", "libmp3lame"), ("aac", "aac")], ids=str)
def test_a_file_that_states_no_length_is_whole_though_its_bit_rate_varies(form, tmp_path):
    quiet_then_loud = np.concatenate([np.zeros(44100 * 9, np.float32), babble(3, rate=44100)])
    options = {"write_xing": "0"} if form[0] == "mp3" else {}
    path = saved(tmp_path, *form, 44100, "mono", quiet_then_loud, quality=118, **options)
    with av.open(str(path)) as container:
        assert container.duration > 13e6  # FFmpeg's guess
    assert Recording(path, RATE).seconds == pytest.approx(12, abs=0.1)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("form", [FORMS[index] for index in (2, 4, 5, 7, 8)], ids=str)
def test_a_truncated_file_is_refused(form, tmp_path):
    content = saved(tmp_path, *form).read_bytes()
    with pytest.raises(InputError, match="damaged"):
        Recording(content[: len(content) // 2], RATE)


def test_what_is_no_recording_gets_one_clear_error(tmp_path):
    inner = write_wav(tmp_path / "inner.wav", babble(1))
    contents = {
        "empty": [b"", write_wav(tmp_path / "none.wav", np.zeros(0)).read_bytes()],
        "not a recording": [
            b"hello\n" * 900,
            b"ffconcat version 1.0\nfile inner.wav\n",
            f"#EXTM3U\n{inner}\n".encode(),
        ],
        "LFS pointer": [b"version https://git-lfs.github.com/spec/v1\n"],
    }
    for words, each in contents.items():
        for content in each:
            (path := tmp_path / "a.wav").write_bytes(content)
            with pytest.raises(InputError, match=words):
                Recording(path, RATE)
    others = {"No such file": tmp_path / "gone.wav", "NaN": np.array([np.nan]), "flat array": np.zeros((2, 9))}
    for words, source in others.items():
        with pytest.raises(InputError, match=words):
            Recording(source, RATE)


def test_windows_end_in_pauses_and_hold_every_sample_once():
    random = np.random.default_rng(0)
    pauses = [np.zeros(RATE // 4) for _ in range(40)]
    sound = np.concatenate([each for pause in pauses for each in (random.normal(size=random.integers(RATE)), pause)])
    windows = Windows(Recording(sound, RATE).blocks(), 4 * RATE)
    seen = []
    while len(window := windows.next()):
        seen.append(window)
        windows.advance(len(window))
    assert np.array_equal(np.concatenate(seen), sound.astype(np.float32))
    assert all(2.5 * RATE < len(each) <= 4 * RATE and not each[-RATE // 20 :].any() for each in seen[:-1])


@pytest.mark.slow
def test_memory_does_not_grow_with_a_recordings_length(tmp_path):
    path = write_wav(tmp_path / "long.wav", np.tile(babble(10), 60))
    tracemalloc.start()
    windows = Windows(Recording(path, RATE).blocks(), 4 * RATE)
    while len(window := windows.next()):
        windows.advance(len(window))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert windows.start == 600 * RATE
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize("level", [0, 1e-4, 0.3])
def test_silence_hiss_and_hum_are_steady_and_speech_among_them_is_not(level):
    random = np.random.default_rng(0)
    white = random.normal(size=30 * RATE)
    rumble = np.fft.irfft(np.fft.rfft(white) * 2000 / np.maximum(np.arange(15 * RATE + 1), 600))
    hum = np.sin(2 * np.pi * 50 * np.arange(30 * RATE) / RATE) + white / 100
    for noise in (white, rumble, hum):
        sound = (level * noise / noise.std()).astype(np.float32)
        assert is_steady(sound)
        sound[RATE : RATE * 3 // 2] += np.repeat(random.normal(size=RATE // 8), 4) * max(2 * level, 1e-3)
        assert not is_steady(sound)
