"""Keep users' text from becoming the markers that a chat template writes, such as the end of a turn.

Before the template runs, a tag goes behind every character of theirs that could start a marker. Afterwards the text is
cut wherever a tagged character does start one, and the pieces are tokenized apart. To tag only whole markers would not
do, as a template may join texts, or remove words from them.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any


class MarkerGuard:
    def __init__(self, markers: Collection[str], template: str) -> None:
        # Digits pass through any filter of a template unchanged.
        self._tag = str(10**23 + secrets.randbelow(9 * 10**23))
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(_any_of(re.escape(marker) for marker in longest_first))

        first_characters = set()
        for marker in markers:
            if marker[0].isalnum():  # A letter or a digit is too common to be tagged wherever it stands.
                first_characters.add(f"{marker[0]}(?={re.escape(marker[1:])})")
            else:
                first_characters.add(re.escape(marker[0]))
        # Templates look for these in a message, as when they take the thinking out of an earlier answer.
        sought = set()
        for element in re.findall(r"</?\w+>", template):
            if not self._marker.search(element):
                sought.add(re.escape(element))
        self._marker_start = re.compile(f"(?!{_any_of(sought)})(?:{_any_of(first_characters)})")

    def tagged(self, given: Any) -> Any:
        """Tag a text, or every text in a JSON-like document."""
        if isinstance(given, str):
            return self._marker_start.sub(lambda found: found[0] + self._tag, given)
        if isinstance(given, Mapping):
            return {self.tagged(key): self.tagged(value) for key, value in given.items()}
        if isinstance(given, list | tuple):
            return [self.tagged(item) for item in given]
        return given

    def pieces(self, rendered: str) -> tuple[list[str], int]:
        """The text without its tags, cut inside each marker that is a user's, and the count of the other markers."""
        parts = rendered.split(self._tag)
        text = "".join(parts)
        cuts = [0]
        place = 0
        for part in parts[:-1]:
            place += len(part)
            if self._marker.match(text, place - 1):
                cuts.append(place)
        cuts.append(len(text))
        pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]

        without_tagged_characters = re.sub(f"(?s).{self._tag}", " ", rendered)
        template_markers = len(self._marker.findall(without_tagged_characters))
        return pieces, template_markers


def _any_of(patterns: Iterable[str]) -> str:
    """A pattern that matches what any of these does, which is nothing if there are none."""
    return "|".join(patterns) or "(?!)"
