"""A recording's transcript, streamed a segment at a time."""

import contextlib
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypedDict

from inlay.load.media.audio import CancelledError, Recording
from inlay.models.whisper.features import RATE
from inlay.tasklib.generation.stream import Stream
from inlay.tasks.speech.decoding import Heard, Listener, SpeechModel
from inlay.tasks.speech.settings import SAMPLES_A_POSITION
from inlay.tasks.speech.windows import Windows, silent_opening, steady_opening

_LEAST_ADVANCE = RATE  # so that a decoder cannot hold the recording up
_LEAST_REST = RATE // 2
_LEAST_TO_HALVE = 8 * RATE


class Segment(TypedDict):
    start: float  # in seconds
    end: float
    text: str  # with the space that parts it from the segment before, in a language that has spaces


@dataclass
class _Transcript:
    language: str | None
    segments: list[Segment] = field(default_factory=list)
    loops: list[float] = field(default_factory=list)
    is_cancelled: bool = False


class Transcription(Stream[Segment]):
    """Yields a window's segments as soon as it is done, to `for` or to `async for`. `cancel` ends it at once."""

    def __init__(
        self,
        model: SpeechModel,
        recording: Recording,
        language: str | None,
        power: AbstractContextManager[object] | None = None,
    ) -> None:
        self._seconds = recording.seconds
        self._transcript = transcript = _Transcript(language)
        super().__init__(_segments(transcript, model, recording, power or contextlib.nullcontext()), transcript)

    @property
    def result(self) -> dict[str, Any]:
        """All that has been yielded so far, as `Session.predict` gives it."""
        transcript = self._transcript
        return {
            "text": "".join(segment["text"] for segment in transcript.segments).strip(),
            "language": transcript.language,
            "duration": round(self._seconds, 2),
            "segments": list(transcript.segments),
            "repeated_at": list(transcript.loops),
        }

    def finish(self) -> dict[str, Any]:
        for _ in self:
            pass
        return self.result


def _segments(
    transcript: _Transcript, model: SpeechModel, recording: Recording, power: AbstractContextManager[object]
) -> Generator[Segment]:
    windows = Windows(recording.blocks(), model.settings.window)
    listener = Listener(model, lambda: transcript.is_cancelled)
    size = None
    with power, contextlib.suppress(CancelledError):
        while not transcript.is_cancelled and len(samples := windows.next(size)):
            size = None
            if opening := steady_opening(samples):
                windows.advance(opening)
                continue
            taken = len(samples)
            if (heard := listener.hear(samples, transcript.language)).is_speech:
                transcript.language = heard.language
                spans, taken = _spans(heard, model.settings.tokens.first_time, len(samples))
                has_lost_the_rest = not heard.is_finished and taken == len(samples)
                if has_lost_the_rest and len(samples) >= _LEAST_TO_HALVE:
                    # The decoder looped or filled its cache, and gave no time to go on from. Half as much may fit.
                    size = len(samples) // 2
                    continue
                if heard.loops:
                    transcript.loops.append(round((windows.start + taken) / RATE, 2))
                for start, end, tokens in spans:
                    if (text := model.tokenizer.decode(tokens)).strip():
                        # The model starts a segment in the silence before it, and its subtitle would be early.
                        first_sound = start + silent_opening(samples[start:end])
                        times = (round((windows.start + sample) / RATE, 2) for sample in (first_sound, end))
                        transcript.segments.append(Segment(start=next(times), end=next(times), text=text))
                        yield transcript.segments[-1]
            windows.advance(taken)


def _spans(heard: Heard, first_time: int, length: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each segment's first and last sample and its tokens, and how many of the window's samples they account for.

    A model that stops inside a segment, or just after opening one, has left the rest to the next window.
    """

    def sample_of(token: int) -> int:
        return min((token - first_time) * SAMPLES_A_POSITION, length)

    spans = []
    start = None
    text: list[int] = []
    for token in heard.tokens:
        if token < first_time:
            text.append(token)
        elif start is None:
            start = sample_of(token)
        else:
            spans.append((start, sample_of(token), text))
            start = None
            text = []
    has_left_some = start is not None or not heard.is_finished
    if spans and has_left_some and _LEAST_ADVANCE <= (rest := spans[-1][1]) <= length - _LEAST_REST:
        return spans, rest
    if text and start is not None:
        spans.append((start, length, text))
    return spans, length
