"""Whisper's special tokens, and the grammar of a transcript: each segment is a time, some text, and a later time."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from inlay.errors import InputError
from inlay.graph.arrays import Floats

ENGLISH = "en"


class SpecialTokens(BaseModel):
    """Tokens of text come before `end`, and times are the last of the vocabulary."""

    model_config = ConfigDict(frozen=True)

    start: NonNegativeInt
    end: NonNegativeInt
    transcribe: NonNegativeInt
    no_speech: NonNegativeInt
    first_time: NonNegativeInt
    # A window's first segment starts within so many steps of time.
    latest_start: NonNegativeInt | None
    # The languages' tokens are given by their codes. A model of English alone has none.
    languages: dict[str, NonNegativeInt]
    # These are never chosen, such as the brackets around "[music]".
    suppressed: tuple[NonNegativeInt, ...]
    # This is the model's own choice, which a caller's overrides.
    language: str | None = None
    # This takes the place of `transcribe` in a model that is set to translate.
    translate: NonNegativeInt | None = None

    def prompt(self, language: str) -> list[int]:
        """The tokens that open a window's transcript."""
        if not self.languages:
            return [self.start]
        task = self.transcribe
        if self.translate is not None:
            task = self.translate
        return [self.start, self.languages[language], task]

    def has_the_vocabulary_of(self, other: "SpecialTokens") -> bool:
        return (self.start, self.end, self.first_time) == (other.start, other.end, other.first_time)

    def checked_language(self, language: object) -> str | None:
        """The model's code for a language that is given as "de", "DE" or "de-AT".

        With none given it is the model's own choice, and None is for it to detect.
        """
        if language is None:
            if self.languages:
                return self.language
            return ENGLISH
        code = str(language).strip().lower().replace("_", "-")
        if code not in self.languages:
            code = code.partition("-")[0]
        known = sorted(self.languages) or [ENGLISH]
        if code not in known:
            raise InputError(
                f"the model knows no language {str(language)[:40]!r}.",
                f"leave it out, or give one of these codes: {', '.join(known)}",
            )
        return code

    def allowed(self, logits: Floats, written: Sequence[int]) -> Floats:
        """The logits, with minus infinity for each token that cannot follow those `written`."""
        first = self.first_time
        logits = logits.copy()
        logits[list(self.suppressed)] = -np.inf
        logits[self.end + 1 : first] = -np.inf
        if not written:
            logits[:first] = -np.inf
            if self.latest_start is not None:
                logits[first + self.latest_start + 1 :] = -np.inf
            return logits
        latest = max(written)
        if written[-1] < first:
            # A segment is open, and must end after it began.
            logits[first : latest + 1] = -np.inf
        elif len(written) == 1 or written[-2] >= first:
            # One has just been opened.
            logits[first:] = -np.inf
        else:
            # One has just been closed.
            logits[: self.end] = -np.inf
            logits[first:latest] = -np.inf
        # The probability of "a time comes now" is spread over many neighbouring times.
        if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf
        return logits
