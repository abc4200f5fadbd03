"""Rank a decoder's layers and tensors by the KL divergence that their rounding causes.

The float model runs forward, in the bundle's basis, and then backward from tokens drawn from its own predictions. That
gives each error's weight in the KL to second order (the Fisher information), so one pass prices every tensor.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.graph.blocks import as_floats
from inlay.graph.closeness import EXACT_DB
from inlay.models import interface
from inlay.models.blocks.arithmetic import RmsNorm
from inlay.models.blocks.block import LentCache
from inlay.models.decoder import HEAD_BIAS, HEAD_NORM, HEAD_WEIGHT
from inlay.models.gradients import HeadPass, LayerPass
from inlay.models.layer import Layer, matrix_name
from inlay.quantize.decoder.conditioned import ConditionedWeights
from inlay.quantize.decoder.layerwise import side_inputs
from inlay.quantize.decoder.names import head_piece, head_ranges, step_names
from inlay.quantize.decoder.stored_decoder import StoredDecoder
from inlay.task_results import Cause, LayerLoss, TensorLoss

MOST_TOKENS = 1024
_ROWS_AT_ONCE = 128


def blame(weights: ConditionedWeights, stored: StoredDecoder, sequences: Sequence[Sequence[int]]) -> list[LayerLoss]:
    """The layers, the worst first, as the first `MOST_TOKENS` tokens of the sequences show them."""
    kept = []
    room = MOST_TOKENS
    for sequence in sequences:
        if room:
            kept.append(list(sequence[:room]))
            room -= len(kept[-1])
    return _Blame(weights, stored, kept).run()


@dataclass
class _Tally:
    """Sums over all the tokens, for one tensor and one cause."""

    loss: float = 0.0
    signal: float = 0.0
    noise: float = 0.0

    @property
    def sqnr_db(self) -> float:
        if not self.noise or not self.signal:
            return EXACT_DB
        return round(float(10 * np.log10(self.signal / self.noise)), 1)


class _Blame:
    def __init__(self, weights: ConditionedWeights, stored: StoredDecoder, sequences: list[list[int]]) -> None:
        self._weights = weights
        self._config = weights.config
        self._stored = stored
        self._sequences = sequences
        self._longest = max(len(sequence) for sequence in sequences)
        self._rope_tables = weights.rope_tables(self._longest)
        # For each sequence, these are its tokens' gains, by the gain's name.
        self._gains: list[dict[str, Floats]] = [{} for _ in sequences]
        self._lent_caches: list[dict[int, LentCache]] = [{} for _ in sequences]
        # For each layer that has embeddings of its own, these are each sequence's rows of them.
        self._token_rows: dict[int, list[Floats]] = {}
        # These go by position: 0 is the embedding, N is layer N - 1, and the last is the head.
        self._tallies: dict[int, dict[tuple[str, Cause], _Tally]] = defaultdict(dict)

    def run(self) -> list[LayerLoss]:
        layers = self._config.layers
        with progress.step("trace the loss to its layers", 2 * layers + 1) as advance:
            rows, streams = self._embed()
            inputs = []
            for index in range(layers):
                inputs.append(streams)
                streams = self._forward(index, streams)
                advance(1)
            gradients = self._head(streams)
            advance(1)
            for index in reversed(range(layers)):
                streams = inputs.pop()
                gradients = self._backward(index, streams, gradients)
                advance(1)
        for number, tokens in enumerate(self._sequences):
            self._add_activation(0, number, interface.stream(0), streams[number], gradients[number])
            rounded = self._stored.embeddings(tokens)
            if rounded is not None:
                error = rounded - rows[number]
                self._add(0, interface.EMBEDDING_TABLE, "weights", rows[number], error, gradients[number])
        return self._ranked()

    def _embed(self) -> tuple[list[Floats], list[Floats]]:
        """Each sequence's rows of the table, and its first stream."""
        table = as_floats(self._weights.embedding())
        positions = self._weights.positions(self._longest)
        rows = [table[tokens] for tokens in self._sequences]
        streams: list[Floats] = rows
        if positions is not None:
            streams = [embedded + positions[: len(embedded)] for embedded in rows]
        for number, stream in enumerate(streams):
            self._work_out_gains(number, {interface.stream(0): stream})
        return rows, streams

    def _pass(self, index: int, layer: Layer, number: int, stream: Floats) -> LayerPass:
        rows = None
        if index in self._token_rows:
            rows = self._token_rows[index][number]
        side = side_inputs(self._config, self._rope_tables, index, len(stream), self._lent_caches[number], rows)
        return LayerPass(layer, self._config.specs[index], stream, side)

    def _by_sequence(self, rows: Floats) -> list[Floats]:
        lengths = [len(sequence) for sequence in self._sequences]
        return np.split(rows, np.cumsum(lengths[:-1], dtype=int))

    def _forward(self, index: int, streams: list[Floats]) -> list[Floats]:
        layer = self._weights.layer(index, self._stored.factors(index))
        spec = self._config.specs[index]
        if spec.token_row_size:
            tokens = np.concatenate(self._sequences).tolist()
            self._token_rows[index] = self._by_sequence(self._weights.folded.token_table(index, tokens))
        outputs = []
        for number, stream in enumerate(streams):
            done = self._pass(index, layer, number, stream)
            probes = dict(zip(spec.stream_tensors(), done.streams, strict=True))
            for block in spec.blocks:
                if block.neurons:
                    probes[spec.tensor(block.neurons.name)] = done.inputs[block.writer]
            self._work_out_gains(number, probes)
            outputs.append(done.streams[-1])
        return outputs

    def _work_out_gains(self, number: int, probes: dict[str, Floats]) -> None:
        known = self._gains[number]
        for gain in self._stored.record.gains:
            if gain.probe in probes:
                peaks = np.abs(probes[gain.probe]).max(axis=1)
                earlier = np.ones_like(peaks)
                if gain.earlier:
                    earlier = known[gain.earlier]
                known[gain.name] = gain.values(peaks, earlier)

    def _backward(self, index: int, streams: list[Floats], gradients: list[Floats]) -> list[Floats]:
        layer = self._weights.layer(index, self._stored.factors(index))
        errors = {}
        for projection, matrix in layer.matrices.items():
            errors[projection] = self._stored.matrix(matrix_name(index, projection)) - matrix.T
        spec = self._config.specs[index]
        last_stream = f"after_{spec.blocks[-1].name}"

        earlier_gradients = []
        for number, stream in enumerate(streams):
            done = self._pass(index, layer, number, stream)
            at_input, at_outputs = done.backward(gradients[number])
            earlier_gradients.append(at_input)
            for projection, at_output in at_outputs.items():
                read = done.inputs[projection]
                product = done.tensors[projection].value
                name = matrix_name(index, projection)
                self._add(index + 1, name, "weights", product, read @ errors[projection], at_output)
            for short_name, (value, gradient) in done.tensors.items():
                name = spec.result(short_name)
                if short_name == last_stream:
                    name = interface.stream(index + 1)
                self._add_activation(index + 1, number, name, value, gradient)
        return earlier_gradients

    def _head(self, streams: list[Floats]) -> list[Floats]:
        """Price the head, and return the gradients at its input."""
        weights = self._weights.head()
        stream = np.concatenate(streams)
        norm = RmsNorm(stream, weights.get(HEAD_NORM), self._config.norm_epsilon)
        error = self._stored.head()
        error -= weights[HEAD_WEIGHT]
        random = np.random.RandomState(0)
        at_normed = []
        for start in range(0, len(stream), _ROWS_AT_ONCE):
            normed = norm.output[start : start + _ROWS_AT_ONCE]
            at_logits = self._price_logits(normed, weights, error, random)
            at_normed.append(at_logits @ weights[HEAD_WEIGHT].T)
        return self._by_sequence(norm.backward(np.concatenate(at_normed)))

    def _price_logits(
        self, normed: Floats, weights: dict[str, Floats], head_error: Floats, random: np.random.RandomState
    ) -> Floats:
        """Returns the gradient at the head's product."""
        position = self._config.layers + 1
        product = normed @ weights[HEAD_WEIGHT]
        logits = product + weights.get(HEAD_BIAS, 0)
        cap = self._config.logit_cap
        head_pass = HeadPass(logits.copy(), cap, random)
        if cap:
            logits = cap * np.tanh(logits)
        probabilities = head_pass.probabilities

        def price(error: Floats) -> Floats:
            """Twice the KL is the variance of the logits' errors. This is each logit's part in it."""
            centred = error - (probabilities * error).sum(axis=1, keepdims=True)
            parts: Floats = probabilities * centred * centred
            return parts

        error: Floats = normed @ head_error
        parts = price(error * head_pass.slopes)
        for number, outputs in enumerate(head_ranges(self._config.vocab_size)):
            columns = slice(outputs.start, outputs.stop)
            self._count(
                position, head_piece(number), "weights", product[:, columns], error[:, columns], parts[:, columns]
            )
        for cause, error in self._stored.errors(interface.LOGITS, logits).items():
            self._count(position, interface.LOGITS, cause, logits, error, price(error))
        return head_pass.backward(range(self._config.vocab_size))

    def _add_activation(self, position: int, number: int, name: str, value: Floats, gradient: Floats) -> None:
        gain = self._stored.record.held_at.get(name)
        if gain:
            factors = self._gains[number][gain][:, None]
            value = value * factors
            gradient = gradient / factors
        for cause, error in self._stored.errors(name, value).items():
            self._add(position, name, cause, value, error, gradient)

    def _add(self, position: int, name: str, cause: Cause, value: Floats, error: Floats, gradient: Floats) -> None:
        moved = (error * gradient).sum(axis=-1)
        self._count(position, name, cause, value, error, moved * moved)

    def _count(self, position: int, name: str, cause: Cause, value: Floats, error: Floats, losses: Floats) -> None:
        tally = self._tallies[position].setdefault((name, cause), _Tally())
        tally.loss += float(losses.sum())
        tally.signal += float(np.vdot(value, value))
        tally.noise += float(np.vdot(error, error))

    def _ranked(self) -> list[LayerLoss]:
        tokens = sum(len(sequence) for sequence in self._sequences)
        names = step_names(self._config.layers)
        layers = []
        for position, tallies in self._tallies.items():
            tensors = []
            for (name, cause), tally in tallies.items():
                if not np.isfinite(tally.loss):
                    # A weight that is not finite spoils all that follows, so it is the first thing to name.
                    tensors.append(TensorLoss(name, cause, np.inf, tally.sqnr_db))
                elif tally.loss:
                    tensors.append(TensorLoss(name, cause, tally.loss / (2 * tokens), tally.sqnr_db))
            if tensors:
                tensors.sort(key=lambda tensor: -tensor.kl)
                kl = sum(tensor.kl for tensor in tensors)
                layers.append(LayerLoss(names[position], position, kl, tuple(tensors)))
        return sorted(layers, key=lambda layer: -layer.kl)
