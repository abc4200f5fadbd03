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
        config = self._config
        states = [embedding[list(tokens)] * config.embedding_scale for tokens in sequences]
        del embedding
        if config.family.names.positions:
            positions = weights.positions()
            states = [state + positions[: len(state)] for state in states]
        with progress.step("run the float model", config.layers) as advance:
            for index in range(config.layers):
                layer = weights.layer(index)
                states = [self._layer(layer, index, state) for state in states]
                advance(1)
        final = self._normalized(np.concatenate(states)) * weights.final_norm()
        if config.family.has_layer_norms:
            final += weights.final_bias()
        head = weights.head()
        blocks = (final[start : start + _QUERIES_AT_ONCE] for start in range(0, len(final), _QUERIES_AT_ONCE))
        return (row for block in blocks for row in _capped(block * config.logit_scale @ head.T, config.logit_cap))

    def _layer(self, layer: Layer, index: int, state: Floats) -> Floats:
        config = self._config

        def linear(name: str, rows: Floats) -> Floats:
            return rows @ layer.matrices[name].T + layer.biases.get(name, np.float32(0))

        def norm(name: str, rows: Floats) -> Floats:
            return self._normalized(rows) * layer.norms[name] if name in layer.norms else rows

        def heads(name: str, rows: Floats) -> Floats:
            return norm(name, linear(name, rows).reshape(len(rows), -1, config.head_size).swapaxes(0, 1))

        normed = norm("attention", state) + layer.biases.get("attention", np.float32(0))
        queries, keys, values = (heads(name, normed) for name in "qkv")
        if (number := config.rope_of_layer[index]) is not None:
            rope = config.ropes[number]
            assert isinstance(rope, Rope)  # A checkpoint has settings; only an export has tables.
            queries, keys = (rotate_by_position(each, rope) for each in (queries, keys))
        window = config.attention_windows[index] or len(state)
        mixed = _attend(queries * config.attention_scale, keys, values, window, config.score_cap)
        state = state + norm("attention_post", linear("o", mixed)) * config.residual_scale

        normed = norm("mlp", state) + layer.biases.get("mlp", np.float32(0))
        activation = _ACTIVATIONS[config.family.activation_names[0]]
        up = linear("up", normed)
        wide = activation(linear("gate", normed)) * up if "gate" in layer.matrices else activation(up)
        return state + norm("mlp_post", linear("down", wide)) * config.residual_scale

    def _normalized(self, state: Floats) -> Floats:
        if self._config.family.has_layer_norms:
            state = state - state.mean(axis=-1, keepdims=True)
        mean_square: Floats = np.mean(state * state, axis=-1, keepdims=True)
        return state * (mean_square + self._config.norm_epsilon) ** -0.5


def _silu(x: Floats) -> Floats:
    sigmoid: Floats = 0.5 + 0.5 * np.tanh(0.5 * x)  # this form of the sigmoid cannot overflow
    return x * sigmoid


def _gelu(x: Floats) -> Floats:
    share: Floats = 0.5 + 0.5 * np.tanh(x * (0.7978845608 + 0.0356774081 * x * x))
    return x * share


_ACTIVATIONS = {"silu": _silu, "gelu_pytorch_tanh": _gelu}


def _capped(x: Floats, cap: float | None) -> Floats:
    capped: Floats = x if cap is None else cap * np.tanh(x / cap)
    return capped


def _attend(queries: Floats, keys: Floats, values: Floats, window: int, cap: float | None) -> Floats:
    kv_heads, tokens, size = keys.shape
    grouped = queries.reshape(kv_heads, -1, tokens, size)
    blocks = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, tokens)
        distance = np.arange(start, end)[:, None] - np.arange(end)
        scores = _capped(grouped[:, :, start:end] @ keys[:, None, :end].swapaxes(-1, -2), cap)
        scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        blocks.append(weights @ values[:, None, :end] / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(blocks, axis=2).reshape(-1, tokens, size).swapaxes(0, 1).reshape(tokens, -1)
