"""The float reference's own arithmetic for each block. It reads a layer's settings and the checkpoint's weights, and
calls nothing of the blocks that it is used to judge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.config import DecoderConfig
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.reference_rope import rotate_by_position
from inlay.models.rope import Rope

_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class ReferenceLayer:
    config: DecoderConfig
    settings: LayerSettings
    weights: Layer

    def bias(self, name: str) -> Floats | np.float32:
        return self.weights.biases.get(name, np.float32(0))

    def linear(self, name: str, rows: Floats) -> Floats:
        return rows @ self.weights.matrices[name].T + self.bias(name)

    def norm(self, name: str, rows: Floats) -> Floats:
        """Apply the norm of this name, if the layer has one."""
        if name not in self.weights.norms:
            return rows
        return normalized(rows, self.config) * self.weights.norms[name]


def normalized(rows: Floats, config: DecoderConfig) -> Floats:
    if config.family.has_layer_norms:
        rows = rows - rows.mean(axis=-1, keepdims=True)
    mean_square: Floats = np.mean(rows * rows, axis=-1, keepdims=True)
    return rows * (mean_square + config.norm_epsilon) ** -0.5


def capped(x: Floats, cap: float | None) -> Floats:
    if cap is None:
        return x
    bounded: Floats = np.tanh(x / cap)
    return cap * bounded


def _attention(layer: ReferenceLayer, normed: Floats) -> Floats:
    settings = layer.settings
    tokens = len(normed)

    def heads(name: str) -> Floats:
        rows = layer.linear(name, normed)
        return layer.norm(name, rows.reshape(tokens, -1, settings.head_size).swapaxes(0, 1))

    queries = heads("q")
    keys = heads("k")
    values = heads("v")
    if settings.rope is not None:
        assert isinstance(settings.rope, Rope), "a checkpoint has settings, and only an export has tables"
        queries = rotate_by_position(queries, settings.rope)
        keys = rotate_by_position(keys, settings.rope)
    mixed = _attend(queries * settings.attention_scale, keys, values, settings.window or tokens, settings.score_cap)
    return layer.linear("o", mixed)


def _attend(queries: Floats, keys: Floats, values: Floats, window: int, cap: float | None) -> Floats:
    kv_heads, tokens, size = keys.shape
    grouped = queries.reshape(kv_heads, -1, tokens, size)
    pieces = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, tokens)
        distance = np.arange(start, end)[:, None] - np.arange(end)
        scores = capped(grouped[:, :, start:end] @ keys[:, None, :end].swapaxes(-1, -2), cap)
        scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        pieces.append(weights @ values[:, None, :end] / weights.sum(axis=-1, keepdims=True))
    heads = np.concatenate(pieces, axis=2).reshape(-1, tokens, size)
    return heads.swapaxes(0, 1).reshape(tokens, -1)


def _mlp(layer: ReferenceLayer, normed: Floats) -> Floats:
    activation = _ACTIVATIONS[layer.config.family.activation_names[0]]
    up = layer.linear("up", normed)
    if "gate" in layer.weights.matrices:
        neurons = activation(layer.linear("gate", normed)) * up
    else:
        neurons = activation(up)
    return layer.linear("down", neurons)


def _silu(x: Floats) -> Floats:
    # This form of the sigmoid cannot overflow.
    sigmoid: Floats = 0.5 + 0.5 * np.tanh(0.5 * x)
    return x * sigmoid


def _gelu(x: Floats) -> Floats:
    probability: Floats = 0.5 + 0.5 * np.tanh(x * (0.7978845608 + 0.0356774081 * x * x))
    return x * probability


_ACTIVATIONS = {"silu": _silu, "gelu_pytorch_tanh": _gelu}

# Each goes by its block's name. From the normalized stream of one whole sequence, it gives the writer's result.
REFERENCE_BLOCKS: dict[str, Callable[[ReferenceLayer, Floats], Floats]] = {"attention": _attention, "mlp": _mlp}
