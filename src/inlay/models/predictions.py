"""A model's likeliest next tokens, found without sorting its vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inlay.graph.arrays import Array, Floats

KEPT = 8
_TOKENS_IN_A_GROUP = 64


class Predictions(NamedTuple):
    """Both are [positions, KEPT]. The tokens of a position are in no order."""

    tokens: Array
    probabilities: Floats


NO_PREDICTIONS = Predictions(np.empty((0, KEPT), np.int32), np.empty((0, KEPT), np.float32))


def likeliest(logits: Array, scale: float = 1.0) -> Predictions:
    """The likeliest tokens of each row of `logits`, which may be integers in steps of `scale`.

    One pass finds the best of each group of tokens, and the likeliest can only lie in the best groups. The
    probabilities are a little high, as they count only the best token of every other group.
    """
    rows, vocabulary = logits.shape
    depth = max(min(_TOKENS_IN_A_GROUP, vocabulary // KEPT), 1)
    groups = vocabulary // depth
    # A group is every `groups`-th token, so that the pass compares long rows, element by element.
    peaks = logits[:, : depth * groups].reshape(rows, depth, groups).max(axis=1)
    members = _best(peaks)[:, :, None] + groups * np.arange(depth)
    left_over = np.broadcast_to(np.arange(depth * groups, vocabulary), (rows, vocabulary - depth * groups))
    candidates = np.concatenate([members.reshape(rows, -1), left_over], axis=1)
    candidate_logits = np.take_along_axis(logits, candidates, axis=1)
    tokens = np.take_along_axis(candidates, _best(candidate_logits), axis=1)

    chosen = np.take_along_axis(logits, tokens, axis=1).astype(np.float32)
    top = chosen.max(axis=1, keepdims=True)
    masses = np.exp((chosen - top) * scale)
    others = np.exp((peaks - top) * scale) * (peaks < chosen.min(axis=1, keepdims=True))
    total = masses.sum(axis=1, keepdims=True) + others.sum(axis=1, keepdims=True)
    return Predictions(tokens, masses / total)


def write_predictions(path: Path, sequences: Sequence[Sequence[int]], predictions: Predictions) -> None:
    """Store some texts, and the predictions after their first tokens, or all."""
    np.savez(
        path,
        text=np.concatenate(sequences).astype(np.int32),
        lengths=[len(sequence) for sequence in sequences],
        tokens=predictions.tokens.astype(np.int32),
        probabilities=predictions.probabilities.astype(np.float16),
    )


def read_predictions(path: Path) -> tuple[list[list[int]], Predictions]:
    with np.load(path) as stored:
        sequences = np.split(stored["text"], np.cumsum(stored["lengths"])[:-1])
        predictions = Predictions(stored["tokens"], stored["probabilities"])
    return [sequence.tolist() for sequence in sequences], predictions


def _best(scores: Array) -> Array:
    """The places of the highest scores in each row."""
    count = min(KEPT, scores.shape[1])
    return np.argpartition(scores, -count, axis=1)[:, -count:]
