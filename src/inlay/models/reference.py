"""The float model in plain NumPy. It shares no arithmetic with the blocks and RoPE tables that it is used to judge."""

from collections.abc import Iterator, Sequence

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.models.layer import Layer
from inlay.models.reference_rope import rotate_by_position
from inlay.models.rope import Rope
from inlay.models.weights import CheckpointWeights

_QUERIES_AT_ONCE = 256


class FloatModel:
    def __init__(self, weights: CheckpointWeights) -> None:
        self._weights = weights
        self._config = weights.config

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
        """The logits after every token. The layers run before this returns, and the head as the rows are read."""
        weights = self._weights
        embedding = weights.embedding()
        states = [embedding[list(tokens)] for tokens in sequences]
        del embedding
        with progress.step("run the float model", self._config.layers) as advance:
            for index, window in enumerate(self._config.attention_windows):
                layer = weights.layer(index)
                states = [self._layer(layer, state, window) for state in states]
                advance(1)
        final = self._rms_norm(np.concatenate(states)) * weights.final_norm()
        head = weights.head()
        blocks = (final[start : start + _QUERIES_AT_ONCE] for start in range(0, len(final), _QUERIES_AT_ONCE))
        return (row for block in blocks for row in block @ head.T)

    def _layer(self, layer: Layer, state: Floats, window: int | None) -> Floats:
        def linear(name: str, rows: Floats) -> Floats:
            return rows @ layer.matrices[name].T + layer.biases.get(name, np.float32(0))

        def heads(name: str, rows: Floats) -> Floats:
            split = linear(name, rows).reshape(len(rows), -1, self._config.head_size).swapaxes(0, 1)
            return self._rms_norm(split) * layer.norms[name] if name in layer.norms else split

        assert isinstance(self._config.rope, Rope)  # A checkpoint has settings; only an export has tables.
        normed = self._rms_norm(state) * layer.norms["attention"]
        queries, keys = (rotate_by_position(heads(name, normed), self._config.rope) for name in ("q", "k"))
        state = state + linear("o", _attend(queries, keys, heads("v", normed), window or len(state)))

        normed = self._rms_norm(state) * layer.norms["mlp"]
        gate = linear("gate", normed)
        silu = gate * (0.5 + 0.5 * np.tanh(0.5 * gate))  # this form of the sigmoid cannot overflow
        return state + linear("down", silu * linear("up", normed))

    def _rms_norm(self, state: Floats) -> Floats:
        mean_square: Floats = np.mean(state * state, axis=-1, keepdims=True)
        return state * (mean_square + self._config.norm_epsilon) ** -0.5


def _attend(queries: Floats, keys: Floats, values: Floats, window: int) -> Floats:
    kv_heads, tokens, size = keys.shape
    grouped = queries.reshape(kv_heads, -1, tokens, size) * size**-0.5
    blocks = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, tokens)
        distance = np.arange(start, end)[:, None] - np.arange(end)
        scores = grouped[:, :, start:end] @ keys[:, None, :end].swapaxes(-1, -2)
        scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        blocks.append(weights @ values[:, None, :end] / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(blocks, axis=2).reshape(-1, tokens, size).swapaxes(0, 1).reshape(tokens, -1)
