"""What each matrix costs at 4 bits: its share of the KL divergence, to second order.

One backward pass, from tokens drawn from the model's own predictions, weighs each rounding error by how much the
predictions move with it (the Fisher information). The 8-bit weights stand for the float ones.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.models import interface
from inlay.models.blocks.arithmetic import RmsNorm
from inlay.models.blocks.block import LentCache
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_BIAS, HEAD_WEIGHT
from inlay.models.gradients import HeadPass, LayerPass
from inlay.models.layer import Layer, matrix_name
from inlay.models.layer_spec import LayerSpec
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun, side_inputs
from inlay.quantize.decoder.names import head_piece, head_ranges
from inlay.quantize.decoder.quantized_layer import QuantizedLayer

_SAMPLED_TOKENS = 1024
_LONGEST_SAMPLE = 128
_HEAD_OUTPUTS_AT_ONCE = 8192


def sampled_lengths(lengths: Sequence[int]) -> dict[int, int]:
    """Which sequences the backward pass uses, evenly spread, and how many of the first tokens of each."""
    usable = [min(length, _LONGEST_SAMPLE) for length in lengths]
    stride = math.ceil(sum(usable) / _SAMPLED_TOKENS)
    return {number: usable[number] for number in range(0, len(usable), stride)}


class _Samples:
    """The starts of the sequences that the backward pass uses."""

    def __init__(self, run: LayerwiseRun) -> None:
        self._run = run
        spans = run.spans()
        lengths = sampled_lengths(run.lengths)
        self._tokens = [run.tokens[spans[number]][:length] for number, length in lengths.items()]
        self._lent_caches: list[dict[int, LentCache]] = [{} for _ in lengths]
        self.cuts = np.cumsum(list(lengths.values()))[:-1]

    def passes(self, spec: LayerSpec, quantized: QuantizedLayer, weights: dict[str, Floats]) -> Iterator[LayerPass]:
        """Take each through the layer with these matrices, from the stream that its step has kept."""
        run = self._run
        layer = Layer.from_graph_weights(weights | quantized.vectors, spec.index)
        streams = np.split(quantized.sample, self.cuts)
        table = interface.token_table(spec.index)
        for stream, tokens, lent_caches in zip(streams, self._tokens, self._lent_caches, strict=True):
            rows = None
            if spec.token_row_size:
                rows = quantized.tables[table][tokens] * quantized.tables[f"{table}/scale"][tokens]
            side = side_inputs(run.config, run.rope_tables, spec.index, len(stream), lent_caches, rows)
            yield LayerPass(layer, spec, stream, side)


def losses_at_4_bits(run: LayerwiseRun, steps: LayerSteps) -> dict[str, float]:
    """The KL divergence that each matrix adds, and for the head that each of its ranges adds."""
    config = run.config
    samples = _Samples(run)
    with progress.step("weigh the matrices", config.layers + 1) as advance:
        gradient, losses = _head(config, QuantizedLayer.from_arrays(steps.layer(config.layers)))
        gradients = np.split(gradient, samples.cuts)
        advance(1)
        for spec in config.specs:
            if spec.lends_cache:
                # Its borrowers come before it on the way back, and need its keys and values.
                list(samples.passes(spec, *_with_real_matrices(steps, spec.index)))
        for spec in reversed(config.specs):
            quantized, weights = _with_real_matrices(steps, spec.index)
            errors = {name: weight.real() - weights[name] for name, weight in quantized.narrow.items()}
            for number, forward in enumerate(samples.passes(spec, quantized, weights)):
                gradients[number], at_outputs = forward.backward(gradients[number])
                for projection, at_output in at_outputs.items():
                    name = matrix_name(spec.index, projection)
                    moved = (forward.inputs[projection] @ errors[name]) * at_output
                    losses[name] = losses.get(name, 0.0) + float(np.vdot(moved, moved))
            advance(1)
    tokens = len(gradient)
    return {name: total / (2 * tokens) for name, total in losses.items()}


def _with_real_matrices(steps: LayerSteps, index: int) -> tuple[QuantizedLayer, dict[str, Floats]]:
    quantized = QuantizedLayer.from_arrays(steps.layer(index))
    return quantized, {name: weight.real() for name, weight in quantized.wide.items()}


def _head(config: DecoderConfig, head: QuantizedLayer) -> tuple[Floats, dict[str, float]]:
    """The gradient at the head's input, and the losses of its ranges. Only a few columns are in floats at a time."""
    wide = head.wide[HEAD_WEIGHT]
    narrow = head.narrow[HEAD_WEIGHT]
    norm = RmsNorm(head.sample, None, config.norm_epsilon)
    basis: Floats = np.eye(config.hidden_size, dtype=np.float32)
    if HEAD_BASIS in head.wide:
        basis = head.wide[HEAD_BASIS].real()
    inputs = norm.output @ basis

    pieces = []
    for start in range(0, config.vocab_size, _HEAD_OUTPUTS_AT_ONCE):
        pieces.append(range(start, min(start + _HEAD_OUTPUTS_AT_ONCE, config.vocab_size)))
    uncapped = np.empty((len(head.sample), config.vocab_size), np.float32)
    for piece in pieces:
        uncapped[:, piece.start : piece.stop] = inputs @ wide.columns(piece).real()
    uncapped += head.vectors.get(HEAD_BIAS, 0)
    head_pass = HeadPass(uncapped, config.logit_cap, np.random.RandomState(0))

    at_inputs = np.zeros_like(inputs)
    token_losses = np.empty(config.vocab_size, np.float32)
    for piece in pieces:
        columns = slice(piece.start, piece.stop)
        weights = wide.columns(piece).real()
        at_inputs += head_pass.backward(piece) @ weights.T
        errors = narrow.columns(piece).real() - weights
        moved = inputs @ errors * head_pass.slopes[:, columns]
        probabilities = head_pass.probabilities[:, columns]
        token_losses[columns] = (probabilities * (1 - probabilities) * moved * moved).sum(axis=0)
    losses = {}
    for number, tokens in enumerate(head_ranges(config.vocab_size)):
        losses[head_piece(number)] = float(token_losses[tokens.start : tokens.stop].sum())
    return norm.backward(at_inputs @ basis.T), losses
