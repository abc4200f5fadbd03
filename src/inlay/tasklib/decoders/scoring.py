"""Compare the static graphs' predictions on a text with the float model's."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.results import Agreement
from inlay.tasklib.generation.guesses import Tree
from inlay.tasklib.generation.sampling import log_softmax
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence


class FloatDecoder(Protocol):
    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
        """The logits [vocabulary] after every token of every sequence, in order, from one forward pass each."""


@dataclass(frozen=True)
class Passage:
    """What one context holds, and the token that follows each of its tokens."""

    tokens: Sequence[int]
    following: Sequence[int]


@dataclass(frozen=True)
class Scores:
    overall: Agreement
    by_graph: dict[str, Agreement]
    perplexity: float
    reference_perplexity: float
    by_passage: list[float]  # each one's KL


def cut_passages(tokens: Sequence[int], opening: Sequence[int], context_length: int, limit: int) -> list[Passage]:
    """Up to `limit` predictions, each context starting with `opening` as the model's inputs always do."""
    passages = []
    room = max(context_length - len(opening), 1)
    # After an opening the first token of the text is predicted too, so the passages need not overlap by one.
    for start in range(0, len(tokens), room + bool(opening)):
        run = [*opening, *tokens[start : start + room + 1]][: min(context_length, limit) + 1]
        if len(run) < 2:
            break
        passages.append(Passage(run[:-1], run[1:]))
        limit -= len(run) - 1
    return passages


def score(
    model: StaticModel,
    reference: FloatDecoder,
    passages: Sequence[Passage],
    decoded_per_window: int,
    short_factors_end: int | None = None,
) -> Scores:
    """Score each position. The graphs take turns, so that each reads rows of the cache that the others wrote."""
    short = short_factors_end or model.context_length
    expected = _as_generated(reference, [passage.tokens for passage in passages], short)
    graphs = []
    rows = []
    with progress.step("score the bundle", sum(len(passage.tokens) for passage in passages)) as advance:
        for passage in passages:
            predictions = _predict(model, passage.tokens, decoded_per_window)
            for (graph, logits), following in zip(predictions, passage.following, strict=True):
                graphs.append(graph)
                rows.append(compare(logits, next(expected), following))
                advance(1)
    table = np.array(rows)
    by_graph = {name: _agreement(table[np.array(graphs) == name]) for name in dict.fromkeys(graphs)}
    ends = np.cumsum([len(passage.tokens) for passage in passages[:-1]], dtype=int)
    by_passage = [float(kls.mean()) for kls in np.split(table[:, 0], ends)]
    return Scores(_agreement(table), by_graph, _perplexity(table[:, 2]), _perplexity(table[:, 3]), by_passage)


def _as_generated(reference: FloatDecoder, sequences: Sequence[Sequence[int]], short: int) -> Iterator[Floats]:
    """The logits that the model gives at each position when the text ends there, as it does in generation.

    LongRoPE chooses its factors by the text's length, so the first `short` positions of a longer one get a pass of
    their own.
    """
    passes = []  # each with the number of its rows that an earlier pass has given
    for tokens in sequences:
        passes.append((tokens[:short], 0))
        if len(tokens) > short:
            passes.append((tokens, short))
    rows = reference.logits([tokens for tokens, _ in passes])
    return (row for tokens, given in passes for row in itertools.islice(rows, given, len(tokens)))


def compare(logits: Floats, expected: Floats, following: int) -> tuple[float, bool, float, float]:
    """KL(float || ours) in nats, whether the top tokens agree, and each side's loss on the token that follows."""
    if not np.isfinite(logits).all():
        return math.nan, False, math.nan, -float(log_softmax(expected)[following])
    ours, theirs = log_softmax(logits), log_softmax(expected)
    kl = float((np.exp(theirs) * (theirs - ours)).sum())
    return kl, bool(ours.argmax() == theirs.argmax()), -float(ours[following]), -float(theirs[following])


def _predict(model: StaticModel, tokens: Sequence[int], decoded_per_window: int) -> Iterator[tuple[str, Floats]]:
    sequence = TokenSequence(model)
    # The end of the text is always decoded, so that even a short one goes through both graphs.
    last_prefilled = max(len(tokens) - decoded_per_window, 1)

    def upcoming(most: int) -> Sequence[int]:
        return tokens[sequence.length : model.step_end(sequence.length, last_prefilled)][:most]

    while sequence.length < len(tokens):
        for logits in sequence.prefill(upcoming(model.prefill_length), every_position=True):
            yield from (("prefill", row) for row in logits)
        for token in tokens[sequence.length :][:decoded_per_window]:
            yield "decode", sequence.decode(token)[0]
        if drafted := upcoming(model.draft_length):
            checked = sequence.check(Tree.chain(drafted))
            yield from (("draft", sequence.accept(checked, node)[0]) for node in range(len(drafted)))


def _agreement(table: Floats) -> Agreement:
    return Agreement(tokens=len(table), kl=float(table[:, 0].mean()), top1=float(table[:, 1].mean()))


def _perplexity(losses: Floats) -> float:
    return math.exp(min(float(losses.mean()), 700))  # JSON has no infinity
