"""An encoder's tokenizer: one text or a pair, between its special tokens, cut to a length."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inlay.models.tokenizer import bare_tokens, load_codec

Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    first_text: range  # where its tokens lie
    is_cut: bool


class EncoderTokenizer:
    """The library's two generations cut texts differently, and the newer gives no offsets, so both are done here."""

    def __init__(self, definition: str, where: str) -> None:
        self._codec = load_codec(definition, where)
        self._templates = {count: self._template(count) for count in (1, 2)}

    def token_id(self, token: str) -> int | None:
        found: int | None = self._codec.token_to_id(token)
        return found

    @property
    def highest_id(self) -> int:
        return int(max(self._codec.get_vocab().values(), default=0))

    def encode(self, texts: Sequence[str], longest: int) -> Tokens:
        template = self._templates[len(texts)]
        parts = [bare_tokens(self._codec, text) for text in texts]
        kept = _longest_first(list(map(len, parts)), longest - sum(token is not None for token, _ in template))
        remaining = iter(part[:count] for part, count in zip(parts, kept, strict=True))
        pairs = [(each, kind) for token, kind in template for each in (next(remaining) if token is None else [token])]
        start = [token for token, _ in template].index(None)
        is_cut = sum(kept) < sum(map(len, parts))
        return Tokens([each for each, _ in pairs], [kind for _, kind in pairs], range(start, start + kept[0]), is_cut)

    def words(self, text: str, tokens: int) -> dict[int, Span]:
        """The words among the text's first `tokens`, each by the place of its first token."""
        found: dict[int, Span] = {}
        before = 0  # No token reaches across white space, so each run between is counted by itself.
        for run in re.finditer(r"\s*\S+", text):
            done = 0
            for start, end in _word_spans(run[0]):
                upto = len(bare_tokens(self._codec, run[0][:end]))
                if before + done >= tokens:
                    return found
                if upto > done:
                    found[before + done] = run.start() + start, run.start() + end
                    done = upto
            before += len(bare_tokens(self._codec, run[0]))
        return found

    def _template(self, count: int) -> list[tuple[int | None, int]]:
        """Each special token with its type, and None where a text goes."""
        bare = bare_tokens(self._codec, "a")
        (whole,) = self._codec.encode_batch(["a" if count == 1 else ("a", "a")])
        ids = list(whole.ids)
        template: list[tuple[int | None, int]] = []
        place = 0
        while place < len(ids):
            is_text = bool(bare) and ids[place : place + len(bare)] == bare
            template.append((None if is_text else ids[place], whole.type_ids[place]))
            place += len(bare) if is_text else 1
        return template


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How much is kept of each text. The longer loses its end first, as in `transformers`."""
    room = max(room, 0)
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def _word_spans(run: str) -> Iterator[Span]:
    """A mark of punctuation is a word by itself, and so is a character of a script that has no spaces."""

    def stands_alone(character: str) -> bool:
        return unicodedata.category(character)[0] in "PS" or unicodedata.name(character, "").startswith("CJK")

    start = len(run) - len(run.lstrip())
    for is_alone, group in itertools.groupby(run[start:], stands_alone):
        size = len(list(group))
        yield from ((at, at + 1) for at in range(start, start + size)) if is_alone else [(start, start + size)]
        start += size
