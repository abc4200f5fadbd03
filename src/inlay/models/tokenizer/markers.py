"""Keep users' text from becoming the markers that a chat template writes, such as the end of a turn.

Before the template runs, a tag goes behind every character of theirs that could start a marker. Afterwards the text is
cut wherever a tagged character does start one, and the pieces are tokenized apart. To tag only whole markers would not
do, as a template may join texts, or remove words from them.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any


class MarkerGuard:
    def __init__(self, markers: Collection[str], template: str) -> None:
        # Digits pass through any filter of a template unchanged.
        self._tag = str(10**23 + secrets.randbelow(9 * 10**23))
        never = "(?!)"
        self._marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or never)
        starts = {
            f"{each[0]}(?={re.escape(each[1:])})" if each[0].isalnum() else re.escape(each[0]) for each in markers
        }
        # Templates look for these in a message, as when they take the thinking out of an earlier answer.
        sought = {re.escape(each) for each in re.findall(r"</?\w+>", template) if not self._marker.search(each)}
        self._start = re.compile(f"(?!{'|'.join(sought) or never})(?:{'|'.join(starts) or never})")

    def tagged(self, given: Any) -> Any:
        """A text, or a JSON-like document of texts."""
        if isinstance(given, str):
            return self._start.sub(lambda found: found[0] + self._tag, given)
        if isinstance(given, Mapping):
            return {self.tagged(key): self.tagged(value) for key, value in given.items()}
        return [self.tagged(each) for each in given] if isinstance(given, list | tuple) else given

    def pieces(self, rendered: str) -> tuple[list[str], int]:
        """The text without its tags, cut inside each marker that is a user's; and how many markers are not."""
        parts = rendered.split(self._tag)
        text = "".join(parts)
        cuts = [0]
        place = 0
        for part in parts[:-1]:
            place += len(part)
            if self._marker.match(text, place - 1):
                cuts.append(place)
        own = len(self._marker.findall(re.sub(f"(?s).{self._tag}", " ", rendered)))
        return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)], own
