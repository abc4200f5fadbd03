"""Recordings in any usual format, read a block at a time as one channel at one rate, on the file's own clock."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from numbers import Integral
from pathlib import Path

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.load.media.audio_file import AudioFile, Frame, empty
from inlay.load.media.audio_framing import damaged

SUFFIXES = (
    *(".wav", ".w64", ".aif", ".aiff", ".aifc", ".flac", ".mp3", ".aac", ".ogg", ".oga", ".opus"),
    *(".m4a", ".m4b", ".mp4", ".m4v", ".mov", ".3gp", ".webm", ".weba", ".mka", ".mkv"),
)
MOST_HOURS_OF_GAPS = 12
# Timestamps jitter by less than these seconds, and FFmpeg's own resampler starts to fill gaps there.
_LEAST_GAP = 0.1
# Floats may pass 1 after a gain or a filter, but not by 24 dB.
_LOUDEST = 16
# Two channels with a lower correlation than this cancel each other.
_OPPOSED = -0.5


class CancelledError(Exception):
    """Whoever asked for the work no longer wants it."""


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Recording:
    """A path, a file's bytes, or an array of one channel at `rate`. It is read through at once, so that a fault in it
    is found before any slow work. That raises CancelledError as soon as `is_cancelled` says so.

    `track` counts from 1, and a file that has several needs it. Where the file's timestamps leave a gap, the
    recording has silence, so that a sample's place tells its time in a player.
    """

    def __init__(
        self, source: object, rate: int, track: int | None = None, is_cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        if track is not None and (isinstance(track, bool) or not isinstance(track, Integral) or track < 1):
            raise InputError(f"track is {track!r}.", "give a sound track's number, counting from 1")
        self.rate = rate
        self.name = str(source) if isinstance(source, str | os.PathLike) else "the recording"
        self._source = _checked_source(source, self.name, rate)
        self._track = 0
        holds_floats = True
        if isinstance(self._source, AudioFile):
            self._track, chosen = self._source.choose_track(track)
            holds_floats = str(chosen.codec).startswith("pcm_f")
        elif track not in (None, 1):
            raise InputError(f"an array has no sound track {track}.", "leave the track out")
        # Each gap's samples of silence are listed under the number of samples of sound that come before it.
        self._gaps: dict[int, int] = {}
        self.length = self._read_through(holds_floats, is_cancelled)

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def blocks(self) -> Iterator[Floats]:
        """The sound, about a second at a time."""
        mixer = _Mixer()
        sound = 0
        for _, channels in self._frames():
            gap = self._gaps.get(sound, 0)
            ends_block = gap > 0 or mixer.length >= self.rate or len(channels) != mixer.channel_count
            if mixer.length and ends_block:
                yield mixer.take()
            for start in range(0, gap, self.rate):
                yield np.zeros(min(self.rate, gap - start), np.float32)
            mixer.add(channels)
            sound += channels.shape[1]
        if mixer.length:
            yield mixer.take()

    def _frames(self) -> Generator[Frame]:
        if isinstance(self._source, AudioFile):
            yield from self._source.frames(self._track, self.rate)
            return
        for start in range(0, len(self._source), self.rate):
            yield Frame(None, self._source[None, start : start + self.rate])

    def _read_through(self, holds_floats: bool, is_cancelled: Callable[[], bool]) -> int:
        """Check the sound, and find its gaps. Returns the length with them.

        The `async` of FFmpeg's resampler would fill gaps too, but it holds each whole in memory, and it drops the sound
        where timestamps start again, as they do in files that were joined.
        """
        least_gap = _LEAST_GAP * self.rate
        sound = 0
        silence = 0
        with contextlib.closing(self._frames()) as frames:
            for time, channels in frames:
                if is_cancelled():
                    raise CancelledError
                self._check_level(channels, holds_floats)
                ahead = 0
                if time is not None:
                    ahead = round(time * self.rate) - sound - silence
                if ahead > least_gap:
                    self._gaps[sound] = ahead
                    silence += ahead
                elif ahead < -least_gap and self._gaps:
                    last_gap = next(reversed(self._gaps.values()))
                    if abs(ahead + last_gap) < least_gap:
                        # The timestamps have come back to where they were, so the last gap was a wild one.
                        self._gaps.popitem()
                        silence -= last_gap
                sound += channels.shape[1]
        if not sound:
            raise empty(self.name)
        hours = silence / self.rate / 3600
        if hours > MOST_HOURS_OF_GAPS:
            raise damaged(self.name, f"its timestamps skip {hours:,.1f} hours, and the limit is {MOST_HOURS_OF_GAPS}")
        return sound + silence

    def _check_level(self, channels: Floats, holds_floats: bool) -> None:
        peak = float(np.abs(channels).max(initial=0))
        if not np.isfinite(peak):
            raise InputError(f"{self.name} holds NaN or infinity.", "record or convert it again")
        if holds_floats and peak > _LOUDEST:
            raise InputError(
                f"{self.name} has a sample of {peak:,.0f}, and sound in floats goes from -1 to 1.",
                "scale it to that range; samples that were 16-bit integers are divided by 32768",
            )


def every_track(path: Path, rate: int) -> list[Recording]:
    """A recording for each of the file's sound tracks."""
    count = len(AudioFile(path.expanduser(), str(path)).tracks())
    return [Recording(path, rate, track) for track in range(1, count + 1)]


def _checked_source(source: object, name: str, rate: int) -> AudioFile | Floats:
    if isinstance(source, str | os.PathLike):
        return AudioFile(Path(source).expanduser(), name)
    if isinstance(source, bytes | bytearray | memoryview):
        return AudioFile(bytes(source), name)
    if isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype.kind == "f":
        return source.astype(np.float32, copy=False)
    raise InputError(
        f"a recording cannot be this {type(source).__name__}.",
        f"give a path, a file's bytes, or a flat array of floats from -1 to 1 at {rate:,} Hz",
    )


class _Mixer:
    """Averages channels. One that is the inverse of the loudest, as a miswired cable makes it, is turned over first."""

    def __init__(self) -> None:
        self._frames: list[Floats] = []
        self._signs = np.ones(0, np.float32)  # They last from block to block, as each change is a click.
        self.length = 0

    @property
    def channel_count(self) -> int:
        return len(self._signs)

    def add(self, channels: Floats) -> None:
        if len(channels) != self.channel_count:
            self._signs = np.ones(len(channels), np.float32)
        self._frames.append(channels)
        self.length += channels.shape[1]

    def take(self) -> Floats:
        """The mix of what has been added since the last time."""
        channels = np.concatenate(self._frames, axis=1)
        self._frames = []
        self.length = 0
        centred = self._signs[:, None] * (channels - channels.mean(axis=1, keepdims=True))
        norms = np.linalg.norm(centred, axis=1)
        loudest = norms.argmax()
        is_inverted = centred @ centred[loudest] < _OPPOSED * norms * norms[loudest]
        self._signs[is_inverted] *= -1
        mixed: Floats = (self._signs[:, None] * channels).mean(axis=0)
        return mixed
