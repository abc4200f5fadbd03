"""An encoder's tokenizer: one text or a pair, between its special tokens, cut to a length."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inlay.models.tokenizer.library import bare_tokens, parse_tokenizer

# A span is the start and the end of some characters of a text.
CharacterRange = tuple[int, int]


@dataclass(frozen=True)
class Tokens:
    """`first_text` has the places of the first text's tokens."""

    ids: list[int]
    type_ids: list[int]
    first_text: range
    is_cut: bool


class EncoderTokenizer:
    """Tokenizing and framing are separate steps, so that a text is tokenized once for any length and any window."""

    def __init__(self, definition: str, where: str) -> None:
        self._library = parse_tokenizer(definition, where)
        self._added = self._library.get_added_tokens_decoder()
        self._templates = {count: self._template(count) for count in (1, 2)}
        # The templates do its work from here on, and it would trim the spaces from the tokens' offsets.
        self._library.post_processor = None

    def token_id(self, token: str) -> int | None:
        return self._library.token_to_id(token)

    def token_text(self, token: int) -> str:
        return str(self._library.id_to_token(token))

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    @property
    def highest_needed_id(self) -> int:
        """An added token is needed only by a text that has it, unless it goes around every text."""
        needed = set(self._library.get_vocab().values()) - self._added.keys()
        for template in self._templates.values():
            for token, _ in template:
                if token is not None:
                    needed.add(token)
        return int(max(needed, default=0))

    def bare(self, text: str) -> list[int]:
        return bare_tokens(self._library, text)

    def special_count(self, texts: int) -> int:
        """How many tokens go around so many texts."""
        return len(self._templates[texts]) - texts

    def encode(self, texts: Sequence[str], longest: int, *, from_the_left: bool = False) -> Tokens:
        parts = [self.bare(text) for text in texts]
        return self.framed(parts, longest, from_the_left=from_the_left)

    def framed(self, parts: Sequence[list[int]], longest: int, *, from_the_left: bool = False) -> Tokens:
        """Put the special tokens around the bare tokens of each text, which lose what is too much."""
        lengths = [len(part) for part in parts]
        counts = _longest_first(lengths, longest - self.special_count(len(parts)))
        kept = []
        for part, count in zip(parts, counts, strict=True):
            if from_the_left:
                kept.append(part[len(part) - count :])
            else:
                kept.append(part[:count])

        template = self._templates[len(parts)]
        ids: list[int] = []
        type_ids: list[int] = []
        for token, type_id in template:
            if token is None:
                piece = kept.pop(0)
            else:
                piece = [token]
            ids += piece
            type_ids += [type_id] * len(piece)
        start = [token for token, _ in template].index(None)
        return Tokens(ids, type_ids, range(start, start + counts[0]), is_cut=counts != lengths)

    def words(self, text: str, tokens: int) -> dict[int, CharacterRange]:
        """The words among the text's first `tokens`, each by the place of its first token."""
        offsets = self._library.encode(text, add_special_tokens=False).offsets
        token_ends = [end for _, end in offsets]
        words: dict[int, CharacterRange] = {}
        last_place = None
        for start, end in _word_spans(text):
            place = bisect.bisect_right(token_ends, start)
            if place == len(offsets) or offsets[place][0] >= end:  # The tokenizer drops these characters.
                continue
            if last_place is not None and offsets[place][0] < words[last_place][1]:
                # One token holds the end of the word before and the start of this one.
                if token_ends[place] >= end:
                    words[last_place] = (words[last_place][0], end)
                    continue
                place += 1
            elif place > 0 and text[start - 1] == " " and offsets[place - 1] == (start - 1, start):
                # The space before a word may be a token by itself, which is then the word's first.
                place -= 1
            if place >= tokens:
                break
            words[place] = (start, end)
            last_place = place
        return words

    def _template(self, count: int) -> list[tuple[int | None, int]]:
        """What goes around `count` texts: each special token with its type, and None where a text goes."""
        bare = bare_tokens(self._library, "a")
        if count == 1:
            framed = self._library.encode("a")
        else:
            framed = self._library.encode("a", "a")
        ids = framed.ids
        template: list[tuple[int | None, int]] = []
        place = 0
        while place < len(ids):
            type_id = framed.type_ids[place]
            if bare and ids[place : place + len(bare)] == bare:
                template.append((None, type_id))
                place += len(bare)
            else:
                template.append((ids[place], type_id))
                place += 1
        return template


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How much is kept of each text. The longer is cut first, as in `transformers`."""
    room = max(room, 0)
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    if lengths[0] > lengths[1]:
        return [longer, shorter]
    return [shorter, longer]


def _word_spans(text: str) -> Iterator[CharacterRange]:
    """White space parts words. A character that stands alone is a word by itself."""
    for run in re.finditer(r"\S+", text):
        start = run.start()
        for is_alone, characters in itertools.groupby(run[0], _stands_alone):
            end = start + len(list(characters))
            if is_alone:
                for place in range(start, end):
                    yield place, place + 1
            else:
                yield start, end
            start = end


def _stands_alone(character: str) -> bool:
    """Whether it is punctuation, a symbol, or of a script that has no spaces."""
    return unicodedata.category(character)[0] in "PS" or unicodedata.name(character, "").startswith("CJK")
