"""The float reference's own arithmetic for each block. It reads a layer's settings and the checkpoint's weights, and
calls nothing of the blocks that it is used to judge."""

from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.models.config import DecoderConfig
from inlay.models.layer import Layer
from inlay.models.layer_spec import LayerSpec
from inlay.models.reference_rope import rotate_by_position
from inlay.models.rope import Rope

_QUERIES_AT_ONCE = 256


@dataclass
class ReferenceText:
    """What the layers know of one sequence beside its stream."""

    # These are the keys and the values of each layer that lends them.
    caches: dict[int, tuple[Floats, Floats]] = field(default_factory=dict)
    # These are the current layer's own embeddings of the tokens.
    token_rows: Floats | None = None
    # Each token attends to so many later ones too.
    reach: Array | int = 0


@dataclass(frozen=True)
class ReferenceLayer:
    config: DecoderConfig
    settings: LayerSpec
    weights: Layer
    text: ReferenceText
    in_bfloat16: bool = False

    def bias(self, name: str) -> Floats | np.float32:
        return self.weights.biases.get(name, np.float32(0))

    def linear(self, name: str, rows: Floats) -> Floats:
        product: Floats = rows @ self.weights.matrices[name].T + self.bias(name)
        if self.in_bfloat16:
            return product.astype(ml_dtypes.bfloat16).astype(np.float32)
        return product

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

    def rotated(name: str) -> Floats:
        if settings.rope is None:
            return heads(name)
        assert isinstance(settings.rope, Rope), "a checkpoint has settings, and only an export has tables"
        return rotate_by_position(heads(name), settings.rope)

    if settings.cache_of is None:
        keys, values = rotated("k"), heads("v")
    else:
        keys, values = layer.text.caches[settings.cache_of]
    if settings.lends_cache:
        layer.text.caches[settings.index] = keys, values
    queries = rotated("q") * settings.attention_scale
    mixed = _attend(queries, keys, values, settings.window or tokens, settings.score_cap, layer.text.reach)
    if "mix_gate" in layer.weights.matrices:
        mixed = mixed * _sigmoid(layer.linear("mix_gate", normed))
    return layer.linear("o", mixed)


def _attend(
    queries: Floats, keys: Floats, values: Floats, window: int, cap: float | None, reach: Array | int
) -> Floats:
    kv_heads, tokens, size = keys.shape
    grouped = queries.reshape(kv_heads, -1, tokens, size)
    pieces = []
    for start in range(0, tokens, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, tokens)
        ahead = np.broadcast_to(reach, tokens)[start:end, None]
        seen = min(end + int(ahead.max()), tokens)
        distance = np.arange(start, end)[:, None] - np.arange(seen)
        scores = capped(grouped[:, :, start:end] @ keys[:, None, :seen].swapaxes(-1, -2), cap)
        scores = np.where((distance >= -ahead) & (distance < window), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        pieces.append(weights @ values[:, None, :seen] / weights.sum(axis=-1, keepdims=True))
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


def _token_gate(layer: ReferenceLayer, stream: Floats) -> Floats:
    assert layer.text.token_rows is not None
    return layer.linear("row_out", _gelu(layer.linear("row_gate", stream)) * layer.text.token_rows)


def _gated_convolution(layer: ReferenceLayer, normed: Floats) -> Floats:
    parameters = layer.weights.parameters
    let_in = layer.linear("entry_gate", normed) * layer.linear("signal", normed)
    convolved = _convolved(let_in, parameters["kernel"]) + parameters.get("kernel_bias", np.float32(0))
    return layer.linear("out", layer.linear("exit_gate", normed) * convolved)


def _convolved(rows: Floats, kernel: Floats) -> Floats:
    taps = kernel.shape[2]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(rows, ((taps - 1, 0), (0, 0))), taps, axis=0)
    convolved: Floats = np.einsum("tck,ck->tc", windows, kernel[:, 0])
    return convolved


def _delta_net(layer: ReferenceLayer, normed: Floats) -> Floats:
    """One token after another, as the rule is defined."""
    parameters = layer.weights.parameters
    tokens = len(normed)
    heads = len(parameters["log_speeds"])
    queries_and_keys = layer.linear("qk", normed)
    convolved = _silu(_convolved(np.hstack([queries_and_keys, layer.linear("v", normed)]), parameters["kernel"]))
    directions, values = np.split(convolved, [queries_and_keys.shape[1]], axis=1)
    *_, memory = layer.settings.states()
    key_size = memory.input_shape(0)[3]
    directions = directions.reshape(tokens, 2, -1, key_size)
    directions = directions / np.sqrt((directions * directions).sum(axis=3, keepdims=True) + 1e-6)
    directions = np.repeat(directions, heads // directions.shape[2], axis=2)
    values = values.reshape(tokens, heads, 1, -1)
    strengths = _sigmoid(layer.linear("b", normed))
    steps = np.logaddexp(0, layer.linear("a", normed) + parameters["step_bias"])
    decays = np.exp(-np.exp(parameters["log_speeds"]) * steps)

    state = np.zeros((heads, key_size, values.shape[3]), values.dtype)
    outputs = np.empty_like(values)
    for token in range(tokens):
        query, key = directions[token, :, :, None]
        state *= decays[token, :, None, None]
        state += key.swapaxes(1, 2) * (strengths[token, :, None, None] * (values[token] - key @ state))
        outputs[token] = query @ state / key_size**0.5
    read_out = (normalized(outputs, layer.config) * parameters["output_scale"]).reshape(tokens, -1)
    return layer.linear("out", read_out * _silu(layer.linear("z", normed)))


def _sigmoid(x: Floats) -> Floats:
    # This form cannot overflow.
    centred: Floats = np.tanh(0.5 * x)
    return 0.5 + 0.5 * centred


def _silu(x: Floats) -> Floats:
    return x * _sigmoid(x)


def _gelu(x: Floats) -> Floats:
    probability: Floats = 0.5 + 0.5 * np.tanh(x * (0.7978845608 + 0.0356774081 * x * x))
    return x * probability


_ACTIVATIONS = {"silu": _silu, "gelu_pytorch_tanh": _gelu}

# Each goes by its block's name. From the normalized stream of one whole sequence, it gives the writer's result.
REFERENCE_BLOCKS: dict[str, Callable[[ReferenceLayer, Floats], Floats]] = {
    "attention": _attention,
    "mlp": _mlp,
    "convolution": _gated_convolution,
    "delta_net": _delta_net,
    "token_gate": _token_gate,
}
