"""What each matrix costs at 4 bits: its share of the KL divergence, to second order.

One backward pass, from tokens drawn from the model's own predictions, weighs each rounding error by how much the
predictions move with it (the Fisher information). The 8-bit weights stand for the float ones.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_BIAS, HEAD_WEIGHT
from inlay.models.gradients import LayerPass, RmsNorm, softmax
from inlay.models.layer import Layer, matrix_name
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun
from inlay.quantize.decoder.quantized_layer import QuantizedLayer

_SAMPLED_TOKENS = 1024
_LONGEST_SAMPLE = 128
_FIRST_HEAD_RANGE = 1024
_HEAD_OUTPUTS_AT_ONCE = 8192


def sampled_lengths(lengths: Sequence[int]) -> dict[int, int]:
    """Which sequences the backward pass uses, evenly spread, and how many of the first tokens of each."""
    starts = [min(length, _LONGEST_SAMPLE) for length in lengths]
    return dict(list(enumerate(starts))[:: math.ceil(sum(starts) / _SAMPLED_TOKENS)])


def head_ranges(vocab_size: int) -> list[range]:
    """The ranges of the head's outputs that may differ in width. Tokenizers number their commonest tokens first, so
    the first outputs are worth far more than the last."""
    doubling = (_FIRST_HEAD_RANGE << step for step in itertools.count())
    cuts = [0, *itertools.takewhile(lambda cut: 2 * cut <= vocab_size, doubling), vocab_size]
    return [range(start, end) for start, end in itertools.pairwise(cuts)]


def head_piece(index: int) -> str:
    return f"{HEAD_WEIGHT}#{index}"


def losses_at_4_bits(run: LayerwiseRun, steps: LayerSteps) -> dict[str, float]:
    """The KL divergence that each matrix adds, and for the head that each of its ranges adds."""
    config = run.config
    cuts = np.cumsum(list(sampled_lengths(run.lengths).values()))[:-1]
    with progress.step("weigh the matrices", config.layers + 1) as advance:
        gradient, losses = _head(config, QuantizedLayer.from_arrays(steps.layer(config.layers)))
        gradients = np.split(gradient, cuts)
        advance(1)
        for index in reversed(range(config.layers)):
            quantized = QuantizedLayer.from_arrays(steps.layer(index))
            weights = {name: weight.real() for name, weight in quantized.wide.items()}
            layer = Layer.from_graph_weights(weights | quantized.vectors, index)
            errors = {name: weight.real() - weights[name] for name, weight in quantized.narrow.items()}
            for number, stream in enumerate(np.split(quantized.sample, cuts)):
                forward = LayerPass(layer, config, stream, run.positions(index, len(stream)))
                gradients[number], at_outputs = forward.backward(gradients[number])
                for projection, at_output in at_outputs.items():
                    name = matrix_name(index, projection)
                    moved = (forward.inputs[projection] @ errors[name]) * at_output
                    losses[name] = losses.get(name, 0.0) + float(np.vdot(moved, moved))
            advance(1)
    return {name: total / (2 * len(gradient)) for name, total in losses.items()}


def _head(config: DecoderConfig, head: QuantizedLayer) -> tuple[Floats, dict[str, float]]:
    """The gradient at the head's input, and the losses of its ranges."""
    wide = head.wide[HEAD_WEIGHT]
    norm = RmsNorm(head.sample, None, config)
    basis = head.wide[HEAD_BASIS].real() if HEAD_BASIS in head.wide else np.eye(config.hidden_size, dtype=np.float32)
    inputs = norm.output @ basis
    vocabulary = range(config.vocab_size)
    pieces = [vocabulary[start : start + _HEAD_OUTPUTS_AT_ONCE] for start in vocabulary[::_HEAD_OUTPUTS_AT_ONCE]]
    probabilities = np.empty((len(head.sample), config.vocab_size), np.float32)
    for piece in pieces:
        probabilities[:, piece.start : piece.stop] = inputs @ wide.columns(piece).real()
    probabilities += head.vectors.get(HEAD_BIAS, 0)
    slopes = np.broadcast_to(np.float32(1), probabilities.shape)  # of each logit, by the head's product
    if cap := config.logit_cap:
        np.tanh(probabilities, out=probabilities)
        slopes = cap * (1 - probabilities * probabilities).astype(np.float16)
        probabilities *= cap
    softmax(probabilities)
    draws = np.random.RandomState(0).random_sample(len(probabilities))
    drawn = [np.searchsorted(row.cumsum(), draw) for row, draw in zip(probabilities, draws, strict=True)]
    drawn_tokens = np.minimum(drawn, config.vocab_size - 1)

    steps = wide.scale[drawn_tokens] * slopes[np.arange(len(drawn_tokens)), drawn_tokens]
    gradient = -(wide.integers[:, drawn_tokens] * steps).T
    by_token = []
    for piece in pieces:
        weights = wide.columns(piece).real()
        chance = probabilities[:, piece.start : piece.stop]
        slope = slopes[:, piece.start : piece.stop]
        gradient += (chance * slope) @ weights.T
        moved = inputs @ (head.narrow[HEAD_WEIGHT].columns(piece).real() - weights) * slope
        by_token.append((chance * (1 - chance) * moved * moved).sum(axis=0))
    losses = np.concatenate(by_token)
    ranges = enumerate(head_ranges(config.vocab_size))
    return norm.backward(gradient @ basis.T), {head_piece(i): float(losses[r.start : r.stop].sum()) for i, r in ranges}
