"""A file's sound tracks, decoded and resampled by FFmpeg's libraries."""

import contextlib
import io
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Floats
from inlay.load.media.audio_framing import damaged, demuxer_options

# FFmpeg also reads playlists and scripts, which would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "wav,w64,aiff,flac,mp3,ogg,mov,aac,matroska", "protocol_whitelist": "none"}
_FORMATS = "give a WAV, FLAC, MP3, Ogg, M4A or WebM file"
# A container gives its times in this unit.
_MICROSECOND = 1e-6
# The padding of a lossy codec may make a file's stated length longer than its sound by these seconds.
_STATED_SLACK = 0.25
# This much may be lost in one place, and is about a syllable.
_MOST_SECONDS_LOST = 0.25
_SECONDS_FORGIVEN_A_SECOND = 0.1
_MOST_TRACKS_NAMED = 16
_OPENING_PACKETS = 4


class Frame(NamedTuple):
    """Sound by channel and sample, with its `time` in seconds as a player shows it."""

    time: float | None
    channels: Floats


class Track(NamedTuple):
    """A sound track, which has no `codec` if FFmpeg cannot decode it."""

    codec: str | None
    description: str


@dataclass(frozen=True)
class AudioFile:
    source: Path | bytes
    name: str

    def tracks(self) -> list[Track]:
        with self._container() as container:
            return [_track_of(stream) for stream in container.streams.audio]

    def choose_track(self, track: int | None) -> tuple[int, Track]:
        """The index and the track for a number that counts from 1. With no number, it is the only track."""
        tracks = self.tracks()
        named = [f"{number} ({found.description})" for number, found in enumerate(tracks[:_MOST_TRACKS_NAMED], 1)]
        choose = 'choose one with --track, or with "track" in Python and on the server'
        if track is None and len(tracks) > 1:
            # They may be speakers, or the same speech in several languages, and a mix of those would be nonsense.
            raise InputError(f"{self.name} has {len(tracks)} sound tracks: {', '.join(named)}.", choose)
        number = track or 1
        if number > len(tracks):
            raise InputError(f"{self.name} has no sound track {number}, only {', '.join(named)}.", choose)
        if tracks[number - 1].codec is None:
            raise InputError(f"FFmpeg cannot decode sound track {number} of {self.name}.", "save it as WAV or FLAC")
        return number - 1, tracks[number - 1]

    def frames(self, index: int, rate: int) -> Generator[Frame]:
        """The track's sound at this rate. A file that holds less than it states is refused when its end is reached."""
        import av  # It is slow to import.

        with self._container() as container:
            start = (container.start_time or 0) * _MICROSECOND
            try:
                # Files that were joined can change their rate or channels midway.
                for _, frames in itertools.groupby(self._decoded(container, index), _form_of):
                    yield from _resampled(frames, rate, start)
            except av.FFmpegError as error:
                raise damaged(self.name, str(error.strerror)) from None

    def _decoded(self, container: Any, index: int) -> Iterator[Any]:
        """As a player does, this passes over a packet that is no sound: a tag between joined files, padding, or a
        click of damage. More than a syllable of those in one place is an error."""
        import av

        stream = container.streams.audio[index]
        kind = container.format.name
        reached = 0.0
        lost = 0.0
        breaks_off = False
        if kind == "matroska,webm":  # It states only the length of its longest track, which may be the picture.
            packets = container.demux()
        else:
            packets = container.demux(stream)
        for packet in packets:
            seconds = float((packet.duration or 0) * (packet.time_base or 0))
            if packet.pts is not None:
                time = float(packet.pts * packet.time_base)
                if kind == "flac" and reached and time > reached + seconds / 2:  # Its frames are numbered in turn.
                    raise damaged(self.name, f"its sound is missing from {reached:.1f} to {time:.1f} seconds")
                reached = max(reached, time + seconds)
            if packet.stream is not stream:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                lost += seconds
                breaks_off = True
                if lost > _MOST_SECONDS_LOST or not seconds:
                    raise damaged(self.name, f"its sound cannot be decoded at {reached:.1f} seconds") from None
                continue
            lost = max(lost - _SECONDS_FORGIVEN_A_SECOND * seconds, 0)
            if packet.size:  # An empty one comes last, to drain the decoder.
                breaks_off = False
            yield from frames
        if breaks_off and kind == "aac":  # It states no length, so this is the only sign that it was cut.
            raise damaged(self.name, f"it breaks off at {reached:.1f} seconds")
        stated = self._stated_end(container, stream)
        if stated > reached + _STATED_SLACK:
            raise damaged(self.name, f"it has {reached:.1f} of its {stated:.1f} seconds")

    def _stated_end(self, container: Any, stream: Any) -> float:
        """The time at which the file itself says that it ends, or 0."""
        kind = container.format.name
        if kind == "matroska,webm":
            return float(container.duration or 0) * _MICROSECOND
        if kind == "mp3":
            return self._stated_mp3_seconds()
        # `demuxer_options` has checked the sizes of WAV and Ogg, and bare AAC states none.
        if kind in ("wav", "w64", "ogg", "aac") or not stream.duration:
            return 0
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)

    def _stated_mp3_seconds(self) -> float:
        """Where an MP3 file states no length, FFmpeg gives an estimate from the file's size, which may be far too long.
        So it is shown only the first frames, of which a stated length is the whole file's and an estimate is nothing.
        """
        import av

        with self._container() as container:
            packets = list(itertools.islice(container.demux(), _OPENING_PACKETS))
            end = max(packet.pos or 0 for packet in packets)
        if len(packets) < _OPENING_PACKETS:
            return 0
        with self._open() as file:
            opening = io.BytesIO(file.read(end))
        with av.open(opening, "r", format="mp3", metadata_errors="ignore") as container:
            return float(container.duration or 0) * _MICROSECOND

    @contextlib.contextmanager
    def _container(self) -> Iterator[Any]:
        import av

        with explain_os_errors(self.name), self._open() as file:
            head = file.read(64)
            if not head:
                raise empty(self.name)
            refuse_lfs_pointer(Path(self.name), head)
            options = _OPTIONS | demuxer_options(file, self.name)
            file.seek(0)
            try:
                container = av.open(file, "r", container_options=options, metadata_errors="ignore")
            except av.FFmpegError:
                raise InputError(f"{self.name} is not a recording, or its start is damaged.", _FORMATS) from None
            with container:
                if not container.streams.audio:
                    raise InputError(f"{self.name} has no sound track.", _FORMATS)
                yield container

    def _open(self) -> BinaryIO:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        if self.source.exists() and not self.source.is_file():  # A pipe cannot be read twice.
            raise InputError(f"{self.name} is not a file.", "save the recording as one, and name that")
        return self.source.open("rb")


def empty(name: str) -> InputError:
    return InputError(f"{name} is empty: it holds no sound.", "record or copy it again")


def _resampled(frames: Iterator[Any], rate: int, start: float) -> Iterator[Frame]:
    """Frames of one form at this rate, with their times counted from `start`."""
    import av

    resampler = av.AudioResampler("fltp", rate=rate, threads=1)
    for frame in itertools.chain(frames, [None]):  # None drains the resampler.
        for resampled in resampler.resample(frame):
            time = resampled.time
            if time is not None:
                time -= start
            yield Frame(time, np.asarray(resampled.to_ndarray(), np.float32))


def _form_of(frame: Any) -> tuple[int, str, str]:
    return frame.rate, frame.layout.name, frame.format.name


def _track_of(stream: Any) -> Track:
    facts = []
    title = stream.metadata.get("title") or stream.metadata.get("name")
    if title:
        facts.append(repr(title[:40]))
    if stream.language not in (None, "und"):
        facts.append(repr(stream.language[:8]))
    codec = None
    if stream.codec_context:
        codec = stream.codec_context.name
        facts.append(f"{codec}, {stream.codec_context.layout.name}")
    else:
        facts.append("no decoder")
    if stream.duration:
        facts.append(f"{float(stream.duration * stream.time_base):.1f} s")
    return Track(codec, ", ".join(facts))
