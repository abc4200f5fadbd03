"""An encoder's tokenizer: one text or a pair, between its special tokens, cut to a length."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from inlay.models.tokenizer.library import bare_tokens, parse_tokenizer

Span = tuple[int, int]  # of characters
_CONTEXT = 32  # How many of the characters before a word are taken to have a say in its tokens.


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    type_ids: list[int]
    first_text: range  # where its tokens lie
    is_cut: bool


class EncoderTokenizer:
    """The library's two generations cut texts differently, and the newer gives no offsets, so both are done here."""

    def __init__(self, definition: str, where: str) -> None:
        self._library = parse_tokenizer(definition, where)
        self._added = self._library.get_added_tokens_decoder()
        self._templates = {count: self._template(count) for count in (1, 2)}

    def token_id(self, token: str) -> int | None:
        found: int | None = self._library.token_to_id(token)
        return found

    def token_text(self, token: int) -> str:
        return str(self._library.id_to_token(token))

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    @property
    def highest_needed_id(self) -> int:
        """An added token is needed only by a text that has it, unless it goes around every text."""
        ordinary = set(self._library.get_vocab().values()) - self._added.keys()
        around = [token for template in self._templates.values() for token, _ in template if token is not None]
        return int(max([*ordinary, *around], default=0))

    def bare(self, text: str) -> list[int]:
        return bare_tokens(self._library, text)

    def special_count(self, texts: int) -> int:
        """How many tokens go around so many texts."""
        return len(self._templates[texts]) - texts

    def encode(self, texts: Sequence[str], longest: int, *, from_the_left: bool = False) -> Tokens:
        return self.framed([self.bare(text) for text in texts], longest, from_the_left=from_the_left)

    def framed(self, parts: Sequence[list[int]], longest: int, *, from_the_left: bool = False) -> Tokens:
        """Put the special tokens around the bare tokens of each text, which lose what is too much."""
        lengths = [len(part) for part in parts]
        counts = _longest_first(lengths, longest - self.special_count(len(parts)))
        kept = []
        for part, count in zip(parts, counts, strict=True):
            kept.append(part[len(part) - count :] if from_the_left else part[:count])

        template = self._templates[len(parts)]
        ids: list[int] = []
        type_ids: list[int] = []
        for token, type_id in template:
            piece = kept.pop(0) if token is None else [token]
            ids += piece
            type_ids += [type_id] * len(piece)
        start = [token for token, _ in template].index(None)
        return Tokens(ids, type_ids, range(start, start + counts[0]), is_cut=counts != lengths)

    def words(self, text: str, tokens: int) -> dict[int, Span]:
        """The words among the text's first `tokens`, each by the place of its first token.

        No token joins two runs of characters across white space, so each run is tokenized behind only the end of the
        one before it. That keeps the time linear.
        """
        tokenize = functools.lru_cache(maxsize=8)(self.bare)
        found: dict[int, Span] = {}
        total = 0  # the tokens up to the end of the run
        before = ""
        before_end = 0
        for run in re.finditer(r"\S+", text):
            if total >= tokens:
                break
            gap = text[before_end : run.start()]
            whole = tokenize(before + gap + run[0])
            total += len(whole) - len(tokenize(before))
            # A space just before a word is a part of its first token, unless it has merged with other white space.
            lead = before + gap
            lead_tokens = tokenize(lead)
            if gap.endswith(" "):
                with_space = tokenize(f"{before} {run[0]}")[len(tokenize(before)) :]
                if whole[len(whole) - len(with_space) :] == with_space:
                    lead = f"{before} "
                    lead_tokens = tokenize(before)
            own = len(tokenize(lead + run[0])) - len(lead_tokens)
            for place, (start, end) in _words_of_run(tokenize, lead, lead_tokens, run[0]).items():
                if place < own and total - own + place < tokens:
                    found[total - own + place] = run.start() + start, run.start() + end
            before = run[0][-_CONTEXT:]
            before_end = run.end()
        return found

    def _template(self, count: int) -> list[tuple[int | None, int]]:
        """Each special token with its type, and None where a text goes."""
        bare = bare_tokens(self._library, "a")
        (whole,) = self._library.encode_batch(["a" if count == 1 else ("a", "a")])
        ids = list(whole.ids)
        template: list[tuple[int | None, int]] = []
        place = 0
        while place < len(ids):
            is_text = bool(bare) and ids[place : place + len(bare)] == bare
            template.append((None if is_text else ids[place], whole.type_ids[place]))
            place += len(bare) if is_text else 1
        return template


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How much is kept of each text. The longer is cut first, as in `transformers`."""
    room = max(room, 0)
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def _words_of_run(tokenize: Callable[[str], list[int]], lead: str, lead_tokens: list[int], run: str) -> dict[int, Span]:
    """Each word of a run without white space, by the place of its first token among the run's."""
    words: dict[int, Span] = {}
    context = lead
    context_tokens = lead_tokens
    count = 0  # the tokens up to the end of the word
    taken = 0  # those that earlier words have
    for start, end in _word_spans(run):
        if len(context) > 2 * _CONTEXT:
            context = context[-_CONTEXT:]
            context_tokens = tokenize(context)
        context += run[start:end]
        with_word = tokenize(context)
        count += len(with_word) - len(context_tokens)
        if count > taken:
            words[taken] = start, end
            taken = count
        elif words and with_word != context_tokens:  # One token holds this word and the end of the one before.
            last = next(reversed(words))
            words[last] = words[last][0], end
        context_tokens = with_word
    return words


def _word_spans(run: str) -> Iterator[Span]:
    """A mark of punctuation is a word by itself, and so is a character of a script that has no spaces."""

    def stands_alone(character: str) -> bool:
        return unicodedata.category(character)[0] in "PS" or unicodedata.name(character, "").startswith("CJK")

    start = 0
    for is_alone, group in itertools.groupby(run, stands_alone):
        end = start + len(list(group))
        if is_alone:
            yield from ((place, place + 1) for place in range(start, end))
        else:
            yield start, end
        start = end
