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
    """Without case or punctuation. An apostrophe joins, and any other mark parts."""
    plain = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(" " if unicodedata.category(each)[0] in "PS" else each for each in plain)
    return _UNSPACED.sub(r" \1 ", spaced).split()


@dataclass(frozen=True)
class Errors:
    count: int  # words changed, lost or added
    words: int  # that were expected

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "Errors":
        """Of each transcript, against the one beside it."""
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
        return round(self.count / self.words, 6) if self.words else None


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
    found += f" ({errors.rate:.1%})" if errors.words else ""
    if against_truth and against_truth[0].words:
        ours, theirs = against_truth
        found += f"; against the true transcripts the {METRIC} is {ours.rate:.1%}, and float's is {theirs.rate:.1%}"
        lost = max(errors, Errors(ours.count - theirs.count, ours.words), key=lambda each: each.rate or each.count)
    verdict: Verdict = "good"
    if lost.count > max(GOOD * lost.words, 1):  # One word can be a near tie.
        verdict = "wrong" if lost.count > WRONG * lost.words else "doubtful"
    advice = "" if verdict == "good" else f" Up to {GOOD:.0%} would be good. {_ADVICE}"
    return Judgement(verdict, f"{found}.{advice}", place, METRIC, errors.rate)
