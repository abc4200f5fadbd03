"""A transcript as a file: plain text, JSON, SubRip or WebVTT."""

import html
import json
from collections.abc import Callable, Mapping
from typing import Any

Transcript = Mapping[str, Any]


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


def _cues(transcript: Transcript, decimal_mark: str) -> list[tuple[str, str]]:
    """Each cue's times and its text, on one line, as a blank one would end the cue."""
    return [
        (" --> ".join(_clock(each[edge], decimal_mark) for edge in ("start", "end")), " ".join(each["text"].split()))
        for each in transcript["segments"]
    ]


def _srt(transcript: Transcript) -> str:
    # SubRip has no escapes, so what a player would take for times or markup becomes its look-alike.
    plain = str.maketrans("<>{}", "\u2039\u203a()")
    cues = enumerate(_cues(transcript, ","), start=1)
    return "".join(f"{number}\n{times}\n{text.translate(plain)}\n\n" for number, (times, text) in cues)


def _vtt(transcript: Transcript) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(transcript, "."))
    return "WEBVTT\n\n" + "".join(cues)


FORMATS: dict[str, Callable[[Transcript], str]] = {
    "txt": lambda transcript: f"{transcript['text']}\n",
    "json": lambda transcript: json.dumps(transcript, indent=2, ensure_ascii=False) + "\n",
    "srt": _srt,
    "vtt": _vtt,
}
