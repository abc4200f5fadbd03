"""A recording is what a player plays, at the times that the player shows."""

import struct
import tracemalloc

import av
import numpy as np
import pytest

from inlay import InputError
from inlay.load.media.audio import CancelledError, Recording, every_track
from tests.support import sound_files
from tests.support.sound_files import write_tracks
from tests.support.tiny_whisper import RATE, babble, write_wav


def tone(seconds, pitch=440):
    time = np.arange(round(seconds * sound_files.RATE)) / sound_files.RATE
    return (0.3 * np.sin(2 * np.pi * pitch * time)).astype(np.float32)


def samples_of(source, track=None):
    recording = Recording(source, RATE, track)
    samples = np.concatenate(list(recording.blocks()))
    assert len(samples) == recording.length
    return samples


def edges(source):
    """The times at which the sound starts and stops, in turn."""
    samples = samples_of(source)
    step = RATE // 50
    is_loud = samples[: len(samples) // step * step].reshape(-1, step).std(axis=1) > 0.05
    return pytest.approx(np.flatnonzero(np.diff([False, *is_loud, False])) * step / RATE, abs=0.07)


def pitch_of(samples):
    return round(np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples), -1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_starts_after_the_picture_keeps_its_time(name, tmp_path):
    assert edges(write_tracks(tmp_path / name, [(5, tone(1))], picture_seconds=9)) == [5, 6]


@pytest.mark.parametrize("name", ["a.webm", "a.ogg"])
def test_a_piece_of_a_broadcast_starts_where_a_player_starts_it(name, tmp_path):
    assert edges(write_tracks(tmp_path / name, [(90_000, tone(1))])) == [0, 1]


@pytest.mark.parametrize(
    ("name", "gap", "options"),
    [
        ("a.webm", 10, {"live": "1"}),
        ("a.webm", 10, {}),
        ("a.mp4", 0.5, {"picture_seconds": 3}),
        ("a.mp4", 3, {"movflags": "frag_keyframe+empty_moov"}),
    ],
    ids=str,
)
def test_a_gap_is_silence(name, gap, options, tmp_path):
    path = write_tracks(tmp_path / name, [(0, tone(1)), (1 + gap, tone(1))], **options)
    assert edges(path) == [0, 1, 1 + gap, 2 + gap]


def test_a_long_gap_is_never_in_memory_and_a_wild_one_is_refused(tmp_path):
    path = write_tracks(tmp_path / "a.webm", [(0, tone(1)), (3600, tone(1))])
    tracemalloc.start()
    length = sum(map(len, Recording(path, RATE).blocks()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length / RATE == pytest.approx(3601, abs=0.1)
    assert peak < 60 * RATE * 4
    with pytest.raises(InputError, match=r"skip 277,777\.8 hours, and the limit is 12"):
        Recording(write_tracks(tmp_path / "b.webm", [(0, tone(1)), (1e9, tone(1))]), RATE)


def test_one_wild_timestamp_moves_nothing(tmp_path):
    content = bytearray(write_tracks(tmp_path / "a.mka", [(0, tone(2))], live="1").read_bytes())
    with av.open(str(tmp_path / "a.mka")) as container:
        packet = list(container.demux())[20]
    # A block has its track's number, and then its time in milliseconds from the start of its cluster.
    content[packet.pos + 1 : packet.pos + 3] = (30_000).to_bytes(2, "big")
    (tmp_path / "a.mka").write_bytes(content)
    with av.open(str(tmp_path / "a.mka")) as container:
        assert max(frame.time for frame in container.decode()) > 29
    assert edges(tmp_path / "a.mka") == [0, 2]


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.aac"])
def test_files_that_were_joined_are_both_heard(name, tmp_path):
    parts = [write_tracks(tmp_path / name, [(0, tone(2, pitch))]).read_bytes() for pitch in (440, 880)]
    samples = samples_of(b"".join(parts))
    assert len(samples) / RATE == pytest.approx(4, abs=0.15)
    assert (pitch_of(samples[: 2 * RATE]), pitch_of(samples[-2 * RATE :])) == (440, 880)


@pytest.mark.parametrize("tail", [bytes(2048), b"TAG" + bytes(125), b"APETAGEX" + bytes(300)], ids=len)
def test_padding_and_tags_after_an_mp3_are_passed_over(tail, tmp_path):
    content = write_tracks(tmp_path / "a.mp3", [(0, tone(2))]).read_bytes()
    assert edges(content + tail) == [0, 2]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ogg", {}),
        ("a.aac", {}),
        ("a.w64", {}),
        ("a.wav", {"rf64": "always"}),
        ("a.aiff", {"codec": "pcm_s16be"}),
        ("a.mkv", {"picture_seconds": 4}),
        ("a.mp4", {"picture_seconds": 4, "movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
    ids=str,
)
def test_a_file_that_has_lost_its_end_is_refused(name, options, tmp_path):
    content = write_tracks(tmp_path / name, [(0, tone(4))], **options).read_bytes()
    assert edges(content) == [0, 4]
    with pytest.raises(InputError, match="truncated or damaged"):
        Recording(content[: len(content) * 3 // 4], RATE)


def test_a_cut_mp3_is_refused_whatever_the_size_of_its_tags(tmp_path):
    content = write_tracks(tmp_path / "a.mp3", [(0, tone(4))], id3v2_version="0").read_bytes()
    tag = b"ID3\x04\0\0" + bytes([0, 8, 0, 0]) + bytes(8 << 14)
    assert edges(tag + content) == [0, 4]
    with pytest.raises(InputError, match=r"2\.0 of its 4\.0 seconds"):
        Recording(tag + content[: len(content) // 2], RATE)


def test_a_click_of_damage_is_passed_over_and_lost_words_are_not(tmp_path):
    path = write_tracks(tmp_path / "a.mp4", [(0, tone(4))])
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux()]

    def with_packets_spoiled(count):
        content = bytearray(path.read_bytes())
        content[places[50] : places[50 + count]] = bytes(places[50 + count] - places[50])
        return bytes(content)

    assert Recording(with_packets_spoiled(1), RATE).seconds == pytest.approx(4, abs=0.05)
    with pytest.raises(InputError, match=r"cannot be decoded at 1\.\d seconds"):
        Recording(with_packets_spoiled(40), RATE)


def test_an_ogg_file_with_a_spoiled_page_is_refused_and_one_with_a_tag_is_not(tmp_path):
    content = bytearray(write_tracks(tmp_path / "a.ogg", [(0, tone(4))]).read_bytes())
    assert edges(content + b"TAG" + bytes(125)) == [0, 4]
    content[content.rindex(b"OggS", 0, len(content) // 2) + 500] ^= 1
    with pytest.raises(InputError, match="fails its checksum"):
        Recording(content, RATE)


def test_a_flac_file_that_has_lost_its_middle_is_refused(tmp_path):
    content = write_tracks(tmp_path / "a.flac", [(0, tone(8))]).read_bytes()
    with pytest.raises(InputError, match="damaged"):
        Recording(content[: len(content) // 2] + content[len(content) * 3 // 4 :], RATE)


@pytest.mark.parametrize("stated", [0, 2 * RATE])
@pytest.mark.parametrize("is_riff_size_stale", [True, False])
def test_a_wav_whose_header_was_never_finished_is_read_whole(stated, is_riff_size_stale, tmp_path):
    path = write_wav(tmp_path / "a.wav", babble(3))
    content = bytearray(path.read_bytes())
    content[40:44] = struct.pack("<I", stated)
    if is_riff_size_stale:
        content[4:8] = struct.pack("<I", stated + 36)
    assert np.array_equal(samples_of(bytes(content)), samples_of(path))


@pytest.mark.parametrize("tail", [b"LIST\x40\0\0\0INFO" + bytes(60), b"ID3\x04" + bytes(99), b"TAG" + b"a" * 125])
def test_what_follows_the_sound_of_a_wav_is_not_heard(tail, tmp_path):
    path = write_wav(tmp_path / "a.wav", babble(1))
    assert np.array_equal(samples_of(path.read_bytes() + tail), samples_of(path))


def test_joined_wav_files_are_not_taken_for_the_first(tmp_path):
    with pytest.raises(InputError, match="several WAV files"):
        Recording(write_wav(tmp_path / "a.wav", babble(1)).read_bytes() * 2, RATE)


def test_several_tracks_are_named_and_one_is_chosen(tmp_path):
    path = write_tracks(tmp_path / "a.mp4", [(0, tone(1, 440))], [(0, tone(2, 880))])
    with pytest.raises(InputError, match=r"2 sound tracks: 1 \('speaker 1', aac, mono, 1\.0 s\), 2 \('speaker 2'"):
        Recording(path, RATE)
    assert [pitch_of(samples_of(path, track)) for track in (1, 2)] == [440, 880]
    assert [round(recording.seconds) for recording in every_track(path, RATE)] == [1, 2]
    for track, words in ((3, "no sound track 3"), (0, "track is 0"), ("1", "track is '1'"), (True, "track is True")):
        with pytest.raises(InputError, match=words):
            Recording(path, RATE, track)
    with pytest.raises(InputError, match="an array has no sound track 2"):
        Recording(babble(1), RATE, 2)


def test_floats_at_the_scale_of_integers_are_refused_and_loud_ones_are_not(tmp_path):
    file = write_tracks(tmp_path / "a.wav", [(0, tone(1) * 32768)], codec="pcm_f32le")
    for source in (babble(1) * 32768, babble(1).astype(np.float64) * 1000, file):
        with pytest.raises(InputError, match="from -1 to 1"):
            Recording(source, RATE)
    assert np.array_equal(samples_of(babble(1) * 10), babble(1) * 10)


def stereo(path, left, right):
    frame = av.AudioFrame.from_ndarray(np.stack([left, right]), "fltp", "stereo")
    frame.rate = RATE
    with av.open(str(path), "w") as container:
        stream = container.add_stream("pcm_f32le", RATE, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def test_opposite_channels_do_not_cancel_and_two_speakers_are_averaged(tmp_path):
    voice = babble(8)
    np.testing.assert_allclose(samples_of(stereo(tmp_path / "a.wav", voice, -voice)), voice, atol=1e-6)
    other = babble(8, seed=1)
    np.testing.assert_allclose(samples_of(stereo(tmp_path / "a.wav", voice, other)), (voice + other) / 2, atol=1e-6)

    inverted_midway = np.concatenate([voice[: 3 * RATE], -voice[3 * RATE :]])
    mixed = samples_of(stereo(tmp_path / "a.wav", voice, inverted_midway))
    for part in (slice(0, 2 * RATE), slice(5 * RATE, None)):
        np.testing.assert_allclose(mixed[part], voice[part], atol=1e-6)


def test_reading_a_file_through_can_be_cancelled(tmp_path):
    answers = iter([False, False, True])
    with pytest.raises(CancelledError):
        Recording(write_wav(tmp_path / "a.wav", babble(9)), RATE, is_cancelled=lambda: next(answers))
