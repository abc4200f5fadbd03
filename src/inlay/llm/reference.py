"""The float model in plain NumPy. It shares no code with the graphs that it is used to judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.llm.config import DecoderConfig
from inlay.llm.weights import CheckpointWeights, Layer

_QUERIES_AT_ONCE = 256


class FloatModel:
    def __init__(self, weights: CheckpointWeights, context_length: int) -> None:
        self._weights = weights
        self._cos, self._sin = weights.config.rope.tables(context_length)

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
        """The layers run before this returns, each over all the sequences; the head runs as rows are read."""
        weights, config = self._weights, self._weights.config
        embedding = weights.embedding()
        states = [embedding[list(tokens)] for tokens in sequences]
        del embedding
        with progress.step("run the float model", config.layers) as advance:
            for index in range(config.layers):
                layer = weights.layer(index)
                states = [self._layer(layer, state, config.attention_windows[index]) for state in states]
                advance(1)
        final, head = rms_norm(np.concatenate(states), config) * weights.final_norm(), weights.head()
        blocks = (final[start : start + _QUERIES_AT_ONCE] for start in range(0, len(final), _QUERIES_AT_ONCE))
        return (row for block in blocks for row in block @ head.T)

    def _layer(self, layer: Layer, state: Floats, window: int | None) -> Floats:
        config = self._weights.config
        normed = rms_norm(state, config) * layer.norms["attention"]
        queries, keys, values = (project_heads(layer, name, normed, config) for name in ("q", "k", "v"))
        attended = _attend(self._turn(queries), self._turn(keys), values, window or len(state))
        state = state + project(layer, "o", attended)
        normed = rms_norm(state, config) * layer.norms["mlp"]
        gate = project(layer, "gate", normed)
        silu = gate * (0.5 + 0.5 * np.tanh(0.5 * gate))  # this form of the sigmoid cannot overflow
        return state + project(layer, "down", silu * project(layer, "up", normed))

    def _turn(self, heads: Floats) -> Floats:
        size, tokens = self._weights.config.rope.rotated_size, heads.shape[1]
        swapped = np.concatenate([np.roll(heads[..., :size], size // 2, axis=-1), heads[..., size:]], axis=-1)
        turned: Floats = heads * self._cos[:tokens] + swapped * self._sin[:tokens]
        return turned


def rms_norm(state: Floats, config: DecoderConfig) -> Floats:
    mean_square: Floats = np.mean(state * state, axis=-1, keepdims=True)
    return state * (mean_square + config.norm_epsilon) ** -0.5


def project(layer: Layer, name: str, state: Floats) -> Floats:
    product = state @ layer.matrices[name].T
    return product + layer.biases[name] if name in layer.biases else product


def project_heads(layer: Layer, name: str, state: Floats, config: DecoderConfig) -> Floats:
    """[heads, tokens, head size], before the rotary embedding."""
    heads = project(layer, name, state).reshape(len(state), -1, config.head_size).swapaxes(0, 1)
    return rms_norm(heads, config) * layer.norms[name] if name in layer.norms else heads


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
