"""The word error rate, and the verdict that follows from it."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from inlay.report.terminal import PLACES, counted
from inlay.results import Place
from inlay.verdicts import Judgement, Verdict

METRIC = "word error rate"
GOOD = 0.06
WRONG = 0.25
_LEAST_WORDS = 5
# Scripts with no spaces between words are scored by their characters: Thai, Lao, Tibetan, Burmese, Khmer, kana, Han.
_UNSPACED = re.compile("([\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")
_ADVICE = "Calibrate on recordings like these, or build with --precision fp16."


def words_of(text: str) -> list[str]:
    """The words, without case or punctuation. An apostrophe joins two words, and any other mark parts them."""
    plain = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    characters = []
    for character in plain:
        is_punctuation_or_symbol = unicodedata.category(character)[0] in "PS"
        if is_punctuation_or_symbol:
            characters.append(" ")
        else:
            characters.append(character)
    return _UNSPACED.sub(r" \1 ", "".join(characters)).split()


@dataclass(frozen=True)
class Errors:
    """The count of substituted, deleted and inserted words, and the number of words that were expected."""

    count: int
    words: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "Errors":
        """The errors of all these transcripts. Each pair is a transcript, and the one that was expected."""
        count = 0
        words = 0
        for ours, expected in pairs:
            expected_words = words_of(expected)
            # With a hint, the library searches a band that widens as it finds errors, and not the whole square.
            count += Levenshtein.distance(words_of(ours), expected_words, score_hint=1)
            words += len(expected_words)
        return cls(count, words)

    @property
    def rate(self) -> float | None:
        if not self.words:
            return None
        return round(self.count / self.words, 6)


def judge_words(errors: Errors, place: Place, against_truth: tuple[Errors, Errors] | None = None) -> Judgement:
    """`errors` are against float. `against_truth` has the bundle's and float's: the verdict is then on what is lost."""
    if max(errors.words, errors.count) < _LEAST_WORDS:
        return Judgement(
            "unchecked",
            f"The float model hears {counted(errors.words, 'word')}, too few to judge by. Verify on more speech.",
            place,
        )
    lost = errors
    found = f"{errors.count:,} of float's {errors.words:,} words differ on {PLACES[place]}"
    if errors.words:
        found += f" ({errors.rate:.1%})"
    if against_truth and against_truth[0].words:
        ours, theirs = against_truth
        found += f"; against the true transcripts the {METRIC} is {ours.rate:.1%}, and float's is {theirs.rate:.1%}"
        beyond_float = Errors(ours.count - theirs.count, ours.words)
        lost = max(errors, beyond_float, key=_severity)
    # One word can be a near tie.
    if lost.count <= max(GOOD * lost.words, 1):
        return Judgement("good", f"{found}.", place, METRIC, errors.rate)
    verdict: Verdict = "doubtful"
    if lost.count > WRONG * lost.words:
        verdict = "wrong"
    return Judgement(verdict, f"{found}. Up to {GOOD:.0%} would be good. {_ADVICE}", place, METRIC, errors.rate)


def _severity(errors: Errors) -> float:
    """The rate, or the count where no words were expected."""
    return errors.rate or errors.count
