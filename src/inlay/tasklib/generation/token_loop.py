"""The loop of every decoder: choose a token from the logits, hand it over, and feed it back."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from inlay.graph.arrays import Floats
from inlay.tasklib.generation.drafting import Drafter
from inlay.tasklib.generation.sequence import TokenSequence


@dataclass(frozen=True)
class ChosenToken:
    """A token, and the logits from which it was chosen. The last one has a reason to stop."""

    token: int
    logits: Floats
    stop_reason: Literal["end_token", "max_tokens", "context_full"] | None = None


def generate_tokens(
    sequence: TokenSequence,
    logits: Floats,
    choose: Callable[[Floats], int],
    end_tokens: Collection[int],
    *,
    max_tokens: int | None = None,
    drafter: Drafter | None = None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Iterator[ChosenToken]:
    """Go on from the sequence, whose last token gave these logits, [vocabulary].

    A token is fed back only when the next is asked for, so a caller that stops pays for no further step. If the
    loop is cancelled, it ends with no token that has a reason to stop.
    """
    decoder = drafter or sequence
    count = 0
    while not is_cancelled():
        token = choose(logits)
        count += 1
        if token in end_tokens:
            yield ChosenToken(token, logits, "end_token")
            return
        if count == max_tokens:
            yield ChosenToken(token, logits, "max_tokens")
            return
        if sequence.is_full:
            yield ChosenToken(token, logits, "context_full")
            return
        yield ChosenToken(token, logits)
        logits = decoder.decode(token)[0]
