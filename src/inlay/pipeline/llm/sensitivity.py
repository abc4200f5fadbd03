"""What each matrix costs at 4 bits: its share of the KL divergence, to second order.

One backward pass, from tokens drawn from the model's own predictions, weighs each rounding error by how much the
predictions move with it (the Fisher information). The 8-bit weights stand for the float ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from inlay.graph.arrays import Floats
from inlay.llm import decoder
from inlay.llm.config import DecoderConfig
from inlay.llm.gradients import LayerPass, Norm, softmax
from inlay.pipeline.llm.layerwise import LayerwiseRun
from inlay.pipeline.llm.npu_step import NpuStep
from inlay.progress import Advance

_TOKENS, _LONGEST = 1024, 128
_FIRST_HEAD_RANGE, _HEAD_OUTPUTS_AT_ONCE = 1024, 8192


def sample_of(sequences: Sequence[Floats]) -> list[Floats]:
    """The starts of some of them, evenly spread."""
    starts = [rows[:_LONGEST] for rows in sequences]
    return starts[:: -(-sum(map(len, starts)) // _TOKENS)]


def head_ranges(vocab_size: int) -> list[range]:
    """Tokenizers number their commonest tokens first, so the head's first outputs are worth far more than its last."""
    doubling = (_FIRST_HEAD_RANGE << step for step in itertools.count())
    cuts = [0, *itertools.takewhile(lambda cut: 2 * cut <= vocab_size, doubling), vocab_size]
    return [range(start, end) for start, end in itertools.pairwise(cuts)]


def losses(
    config: DecoderConfig, run: LayerwiseRun, step_of: Callable[[int], NpuStep], advance: Advance
) -> dict[str, float]:
    """By matrix, and for the head by each of its ranges."""
    cuts = np.cumsum([len(rows) for rows in sample_of([np.empty(length) for length in run.lengths])])[:-1]
    gradient, found = _head(config, step_of(config.layers))
    gradients = np.split(gradient, cuts)
    advance(1)
    for index in reversed(range(config.layers)):
        step = step_of(index)
        named = {name: rounded.real() for name, rounded in step.wide.items()}
        layer = decoder.layer_of(named | step.vectors, index)
        errors = {name: rounded.real() - named[name] for name, rounded in step.narrow.items()}
        for number, stream in enumerate(np.split(step.sample, cuts)):
            done = LayerPass(layer, config, stream, run.rotary, run.mask(len(stream)))
            gradients[number], at_outputs = done.backward(gradients[number])
            for projection, at_output in at_outputs.items():
                name = decoder.matrix_name(index, projection)
                moved = (done.inputs[projection] @ errors[name]) * at_output
                found[name] = found.get(name, 0.0) + float(np.vdot(moved, moved))
        advance(1)
    return {name: total / (2 * len(gradient)) for name, total in found.items()}


def _head(config: DecoderConfig, step: NpuStep) -> tuple[Floats, dict[str, float]]:
    wide, narrow = step.wide[decoder.HEAD_WEIGHT], step.narrow[decoder.HEAD_WEIGHT]
    norm, everything = Norm(step.sample, None, config), range(config.vocab_size)
    pieces = [everything[start : start + _HEAD_OUTPUTS_AT_ONCE] for start in everything[::_HEAD_OUTPUTS_AT_ONCE]]
    shares = np.empty((len(step.sample), config.vocab_size), np.float32)
    for piece in pieces:
        shares[:, piece.start : piece.stop] = norm.output @ wide.outputs(piece).real()
    softmax(shares)
    draws = np.random.RandomState(0).random_sample(len(shares))
    drawn = [np.searchsorted(row.cumsum(), draw) for row, draw in zip(shares, draws, strict=True)]
    drawn_tokens = np.minimum(drawn, config.vocab_size - 1)
    gradient, by_token = -(wide.codes[:, drawn_tokens] * wide.scales[drawn_tokens]).T, []
    for piece in pieces:
        weights, share = wide.outputs(piece).real(), shares[:, piece.start : piece.stop]
        gradient += share @ weights.T
        moved = norm.output @ (narrow.outputs(piece).real() - weights)
        by_token.append((share * (1 - share) * moved * moved).sum(axis=0))
    each = np.concatenate(by_token)
    ranges = enumerate(head_ranges(config.vocab_size))
    return norm.backward(gradient), {decoder.head_piece(i): float(each[r.start : r.stop].sum()) for i, r in ranges}
