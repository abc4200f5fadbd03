"""A transcript as a file: plain text, JSON, SubRip or WebVTT."""

import html
import json
from collections.abc import Callable, Mapping
from typing import Any

TranscriptResult = Mapping[str, Any]


def _timestamp(seconds: float, decimal_mark: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_mark}{milliseconds:03}"


def _cues(transcript: TranscriptResult, decimal_mark: str) -> list[tuple[str, str]]:
    """Each cue's times and its text. The text is on one line, as a blank one would end the cue."""
    cues = []
    for segment in transcript["segments"]:
        start = _timestamp(segment["start"], decimal_mark)
        end = _timestamp(segment["end"], decimal_mark)
        text = " ".join(segment["text"].split())
        cues.append((f"{start} --> {end}", text))
    return cues


def _txt(transcript: TranscriptResult) -> str:
    return f"{transcript['text']}\n"


def _json(transcript: TranscriptResult) -> str:
    return json.dumps(transcript, indent=2, ensure_ascii=False) + "\n"


def _srt(transcript: TranscriptResult) -> str:
    # SubRip has no escapes, so what a player would take for times or markup becomes its look-alike.
    look_alikes = str.maketrans("<>{}", "\u2039\u203a()")
    blocks = []
    for number, (times, text) in enumerate(_cues(transcript, ","), start=1):
        blocks.append(f"{number}\n{times}\n{text.translate(look_alikes)}\n\n")
    return "".join(blocks)


def _vtt(transcript: TranscriptResult) -> str:
    blocks = ["WEBVTT\n\n"]
    for times, text in _cues(transcript, "."):
        blocks.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
    return "".join(blocks)


FORMATS: dict[str, Callable[[TranscriptResult], str]] = {"txt": _txt, "json": _json, "srt": _srt, "vtt": _vtt}
