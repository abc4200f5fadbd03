"""Recordings in any usual format, read a block at a time as one channel at one rate."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Floats

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".aif", ".aiff")
# FFmpeg also reads playlists and scripts, which would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "wav,w64,aiff,flac,mp3,ogg,mov,aac,matroska", "protocol_whitelist": "none"}
_FORMATS = "give a WAV, FLAC, MP3, Ogg, M4A or WebM file"
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # A recorder that writes to a pipe states this much or more.
_STATED_SLACK = 0.25  # seconds, for the padding of a lossy codec


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Recording:
    """A path, a file's bytes, or an array of one channel at `rate`. It is read through at once, so that a fault in it
    is found before any slow work."""

    def __init__(self, source: object, rate: int) -> None:
        self.rate = rate
        self.name = "the recording"
        self._source: Path | bytes | Floats
        if isinstance(source, str | os.PathLike):
            self._source = Path(source).expanduser()
            self.name = str(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._source = bytes(source)
        elif isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype.kind == "f":
            self._source = source.astype(np.float32, copy=False)
        else:
            raise InputError(
                f"a recording cannot be this {type(source).__name__}.",
                f"give a path, a file's bytes, or a flat array of floats from -1 to 1 at {rate:,} Hz",
            )
        self.length = 0
        for block in self.blocks():
            if not np.isfinite(block).all():
                raise InputError(f"{self.name} holds NaN or infinity.", "record or convert it again")
            self.length += len(block)
        if not self.length:
            raise InputError(f"{self.name} is empty: it holds no sound.", "record or copy it again")

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def blocks(self) -> Iterator[Floats]:
        if isinstance(self._source, np.ndarray):
            yield from (self._source[at : at + self.rate] for at in range(0, len(self._source), self.rate))
            return
        import av  # slow to import

        with explain_os_errors(self.name), self._opened(self._source) as file:
            if not self._has_content(file):
                return
            try:
                container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
            except av.FFmpegError:
                raise InputError(f"{self.name} is not a recording, or its start is damaged.", _FORMATS) from None
            with container:
                if not container.streams.audio:
                    raise InputError(f"{self.name} has no sound track.", _FORMATS)
                try:
                    yield from self._decoded(container)
                except av.FFmpegError as error:
                    raise self._damaged(str(error.strerror)) from None

    def _opened(self, source: Path | bytes) -> contextlib.AbstractContextManager[BinaryIO]:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        if source.exists() and not source.is_file():  # A pipe cannot be read twice.
            raise InputError(f"{self.name} is not a file.", "save the recording as one, and name that")
        return source.open("rb")

    def _has_content(self, file: BinaryIO) -> bool:
        head = file.read(64)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        refuse_lfs_pointer(Path(self.name), head)
        # FFmpeg takes the length of a short WAV file from its size, and says nothing. Some writers count the header.
        stated = int.from_bytes(head[4:8], "little")
        if head.startswith(b"RIFF") and size + len(head) < stated < _UNKNOWN_RIFF_SIZE:
            raise self._damaged(f"it has {size:,} of its {stated + 8:,} bytes")
        return bool(size)

    def _decoded(self, container: Any) -> Iterator[Floats]:
        import av

        stream = container.streams.audio[0]
        count = 0
        # Files that were joined can change their rate or channels midway.
        for _, frames in itertools.groupby(container.decode(stream), lambda f: (f.rate, f.layout.name, f.format.name)):
            resampler = av.AudioResampler("fltp", rate=self.rate)
            for frame in itertools.chain(frames, [None]):
                for resampled in resampler.resample(frame):
                    count += resampled.samples
                    yield resampled.to_ndarray().mean(axis=0)
        if (stated := _stated_seconds(container)) > count / self.rate + _STATED_SLACK:
            raise self._damaged(f"it has {count / self.rate:.1f} of its {stated:.1f} seconds")

    def _damaged(self, why: str) -> InputError:
        return InputError(f"{self.name} is truncated or damaged: {why}.", "copy it again, or save it anew in an editor")


def _stated_seconds(container: Any) -> float:
    """The length that the file itself gives its sound, or 0."""
    stream = container.streams.audio[0]
    if not stream.duration:  # WebM states only that of its longest track, in microseconds.
        return float(container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    seconds = float(stream.duration * stream.time_base)
    if container.format.name in ("mp3", "aac") and stream.bit_rate:
        # Where these state none, FFmpeg divides the size by the opening's bit rate, which is low after a quiet start.
        return 0 if 8 * container.size / stream.bit_rate > seconds - _STATED_SLACK else seconds
    return seconds
