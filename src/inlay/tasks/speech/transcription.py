"""A recording's transcript, streamed a segment at a time."""

import contextlib
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from inlay.graph.arrays import Floats
from inlay.load.media.audio import CancelledError, Recording
from inlay.models.whisper.features import HOP, RATE
from inlay.tasklib.generation.stream import Stream
from inlay.tasklib.verbs import SegmentDetails
from inlay.tasks.speech.decoding import Hypothesis, SpeechModel, decode_window
from inlay.tasks.speech.settings import SAMPLES_A_POSITION
from inlay.tasks.speech.windows import Windows, silent_opening, steady_opening

# A window moves on by at least this much, so that a decoder cannot hold the recording up.
_LEAST_ADVANCE = RATE
_LEAST_REST = RATE // 2
_LEAST_TO_HALVE = 8 * RATE


class Segment(TypedDict):
    """The times are in seconds. In a language that has spaces, the text starts with the one before its first word."""

    start: float
    end: float
    text: str


class _TokenSegment(NamedTuple):
    """The times are in samples, from the start of the window."""

    start: int
    end: int
    tokens: list[int]


@dataclass
class _Transcript:
    language: str | None
    prompt: Sequence[int]
    segments: list[Segment] = field(default_factory=list)
    details: list[SegmentDetails] = field(default_factory=list)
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
        prompt: Sequence[int] = (),
    ) -> None:
        self._seconds = recording.seconds
        self._transcript = _Transcript(language, prompt)
        segments = _segments(self._transcript, model, recording, power or contextlib.nullcontext())
        super().__init__(segments, self._transcript)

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

    @property
    def details(self) -> list[SegmentDetails]:
        return list(self._transcript.details)

    def finish(self) -> dict[str, Any]:
        for _ in self:
            pass
        return self.result


def _segments(
    transcript: _Transcript, model: SpeechModel, recording: Recording, power: AbstractContextManager[object]
) -> Generator[Segment]:
    windows = Windows(recording.blocks(), model.settings.window)
    sequence = model.new_sequence()
    shorter_size = None
    with power, contextlib.suppress(CancelledError):
        while not transcript.is_cancelled:
            samples = windows.next(shorter_size)
            shorter_size = None
            if len(samples) == 0:
                break
            steady_samples = steady_opening(samples)
            if steady_samples:
                windows.advance(steady_samples)
                continue
            hypothesis = decode_window(
                model, sequence, samples, transcript.language, lambda: transcript.is_cancelled, transcript.prompt
            )
            if not hypothesis.is_speech:
                windows.advance(len(samples))
                continue

            transcript.language = hypothesis.language
            token_segments, taken = _split_at_times(hypothesis, model.settings.tokens.first_time, len(samples))
            has_lost_the_rest = not hypothesis.is_finished and taken == len(samples)
            if has_lost_the_rest and len(samples) >= _LEAST_TO_HALVE:
                # The decoder looped or filled its cache, and gave no time to go on from. Half as much may fit.
                shorter_size = len(samples) // 2
                continue
            if hypothesis.loops:
                transcript.loops.append(_in_seconds(windows.start + taken))
            for segment, tokens in _with_text(token_segments, model, samples, windows.start):
                transcript.segments.append(segment)
                transcript.details.append(_details(tokens, hypothesis, model, windows.start))
                yield segment
            windows.advance(taken)


def _with_text(
    token_segments: Sequence[_TokenSegment], model: SpeechModel, samples: Floats, window_start: int
) -> Iterator[tuple[Segment, list[int]]]:
    """Those of a window's segments that have any text, with their times in the whole recording, and their tokens."""
    for start, end, tokens in token_segments:
        text = model.tokenizer.decode(tokens)
        if not text.strip():
            continue
        # The model starts a segment in the silence before it, and its subtitle would be early.
        first_sound = start + silent_opening(samples[start:end])
        segment = Segment(start=_in_seconds(window_start + first_sound), end=_in_seconds(window_start + end), text=text)
        yield segment, tokens


def _details(tokens: list[int], hypothesis: Hypothesis, model: SpeechModel, window_start: int) -> SegmentDetails:
    text_tokens = [token for token in hypothesis.tokens if token < model.settings.tokens.end]
    window_text = model.tokenizer.decode(text_tokens).strip().encode()
    return SegmentDetails(
        tokens=tokens,
        seek=window_start // HOP,
        temperature=hypothesis.temperature,
        avg_logprob=hypothesis.mean_log_probability,
        compression_ratio=len(window_text) / len(zlib.compress(window_text)),
        no_speech_prob=hypothesis.no_speech_probability,
    )


def _in_seconds(samples: int) -> float:
    return round(samples / RATE, 2)


def _split_at_times(hypothesis: Hypothesis, first_time: int, length: int) -> tuple[list[_TokenSegment], int]:
    """The segments of a window of `length` samples, and how many of its samples they account for.

    A model that stops inside a segment, or just after opening one, has left the rest to the next window.
    """

    def sample_of(token: int) -> int:
        return min((token - first_time) * SAMPLES_A_POSITION, length)

    segments = []
    start = None
    text: list[int] = []
    for token in hypothesis.tokens:
        if token < first_time:
            text.append(token)
        elif start is None:
            start = sample_of(token)
        else:
            segments.append(_TokenSegment(start, sample_of(token), text))
            start = None
            text = []
    has_left_some = start is not None or not hypothesis.is_finished
    if segments and has_left_some and _LEAST_ADVANCE <= segments[-1].end <= length - _LEAST_REST:
        return segments, segments[-1].end
    if text and start is not None:
        segments.append(_TokenSegment(start, length, text))
    return segments, length
