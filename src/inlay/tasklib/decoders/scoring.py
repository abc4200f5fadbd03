"""Compare the static graphs' predictions on a text with the float model's."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.task_results import Agreement
from inlay.tasklib.generation.sampling import log_softmax
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.generation.token_tree import TokenTree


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
    # These are the KLs of the passages.
    by_passage: list[float]


class PositionScore(NamedTuple):
    """KL(float || ours) in nats, whether the top tokens agree, and each side's loss on the token that follows."""

    kl: float
    top1_agrees: bool
    loss: float
    reference_loss: float


def cut_passages(tokens: Sequence[int], opening: Sequence[int], context_length: int, limit: int) -> list[Passage]:
    """Up to `limit` predictions, each context starting with `opening` as the model's inputs always do."""
    passages = []
    room = max(context_length - len(opening), 1)
    stride = room
    if opening:
        # After an opening the first token of the text is predicted too, so the passages need not overlap by one.
        stride += 1
    for start in range(0, len(tokens), stride):
        run = [*opening, *tokens[start : start + room + 1]]
        run = run[: min(context_length, limit) + 1]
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
    """Score each position. The graphs take turns, so that each reads states that the others wrote."""
    short = short_factors_end or model.context_length
    expected = as_generated(reference, [passage.tokens for passage in passages], short)
    by_graph: dict[str, list[PositionScore]] = {}
    by_passage = []
    with progress.step("score the bundle", sum(len(passage.tokens) for passage in passages)) as advance:
        for passage in passages:
            in_passage = []
            predictions = _predict(model, passage.tokens, decoded_per_window)
            for (graph, logits), following in zip(predictions, passage.following, strict=True):
                position = compare(logits, next(expected), following)
                in_passage.append(position)
                by_graph.setdefault(graph, []).append(position)
                advance(1)
            by_passage.append(in_passage)
    return summed_up(by_passage, by_graph)


def summed_up(by_passage: Sequence[Sequence[PositionScore]], by_graph: Mapping[str, Sequence[PositionScore]]) -> Scores:
    overall = list(itertools.chain.from_iterable(by_passage))
    return Scores(
        overall=_agreement(overall),
        by_graph={graph: _agreement(positions) for graph, positions in by_graph.items()},
        perplexity=_perplexity([position.loss for position in overall]),
        reference_perplexity=_perplexity([position.reference_loss for position in overall]),
        by_passage=[_agreement(positions).kl for positions in by_passage],
    )


def as_generated(reference: FloatDecoder, sequences: Sequence[Sequence[int]], short: int) -> Iterator[Floats]:
    """The logits that the model gives at each position when the text ends there, as it does in generation.

    LongRoPE chooses its factors by the text's length, so the first `short` positions of a longer one get a pass of
    their own.
    """
    passes = []
    # For each pass, an earlier one has given so many of its rows.
    rows_given = []
    for tokens in sequences:
        passes.append(tokens[:short])
        rows_given.append(0)
        if len(tokens) > short:
            passes.append(tokens)
            rows_given.append(short)
    return _without_repeats(reference.logits(passes), passes, rows_given)


def _without_repeats(
    rows: Iterator[Floats], passes: Sequence[Sequence[int]], rows_given: Sequence[int]
) -> Iterator[Floats]:
    for tokens, given in zip(passes, rows_given, strict=True):
        yield from itertools.islice(rows, given, len(tokens))


def compare(logits: Floats, expected: Floats, following: int) -> PositionScore:
    theirs = log_softmax(expected)
    reference_loss = -float(theirs[following])
    if not np.isfinite(logits).all():
        return PositionScore(math.nan, False, math.nan, reference_loss)
    ours = log_softmax(logits)
    kl = float((np.exp(theirs) * (theirs - ours)).sum())
    top1_agrees = bool(ours.argmax() == theirs.argmax())
    return PositionScore(kl, top1_agrees, -float(ours[following]), reference_loss)


def _predict(model: StaticModel, tokens: Sequence[int], decoded_per_window: int) -> Iterator[tuple[str, Floats]]:
    """The logits after each token, with the kind of graph that gave them."""
    sequence = TokenSequence(model)
    # The end of the text is always decoded, so that even a short one goes through both graphs.
    last_prefilled = max(len(tokens) - decoded_per_window, 1)

    def upcoming(most: int) -> Sequence[int]:
        end = model.step_end(sequence.length, last_prefilled)
        return tokens[sequence.length : end][:most]

    while sequence.length < len(tokens):
        for logits in sequence.prefill(upcoming(model.prefill_length), every_position=True):
            for row in logits:
                yield "prefill", row
        for token in tokens[sequence.length : sequence.length + decoded_per_window]:
            yield "decode", sequence.decode(token)[0]
        drafted = upcoming(sequence.draft_length)
        if drafted:
            checked = sequence.check(TokenTree.chain(drafted))
            for node in range(len(drafted)):
                yield "draft", sequence.accept(checked, node)[0]


def _agreement(positions: Sequence[PositionScore]) -> Agreement:
    kl = np.mean([position.kl for position in positions])
    top1 = np.mean([position.top1_agrees for position in positions])
    return Agreement(tokens=len(positions), kl=float(kl), top1=float(top1))


def _perplexity(losses: Sequence[float]) -> float:
    # The result stays finite, as JSON has no infinity.
    return math.exp(min(float(np.mean(losses)), 700))
