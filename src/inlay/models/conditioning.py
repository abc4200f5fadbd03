"""Change the weights so that the model computes the same logits from values that are easier to quantize."""

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.config import DecoderConfig
from inlay.models.gradients import RmsNorm
from inlay.models.layer import Layer
from inlay.models.rotation import Rotation

# A channel that calibration left nearly silent may not stay so.
_MOST_UNEVEN_PEAKS = 64
_DEVIATIONS = 4.5
# 0.5 would make every direction of the weights one size, at the cost of the loudest inputs.
_BASIS_POWER = 0.35
_QUIETEST_DIRECTION = 1e-3


def fold_attention_scale(layer: Layer, config: DecoderConfig) -> None:
    _scale_outputs(layer, "q", np.full((config.heads, config.head_size), config.query_scale, np.float32))


def cache_peaks(layer: Layer, config: DecoderConfig, rotated_size: int, stream: Floats) -> Floats:
    """The peak of each channel of the keys and of the values, [2, KV heads, head size].

    `stream` is [tokens, hidden], in the basis that `layer` reads.
    """
    normed = RmsNorm(stream, None, config).output
    of_keys = _key_peaks(_heads(layer, "k", normed, config), rotated_size)
    if "k" in layer.norms:  # One norm serves every head, so they must share their peaks.
        of_keys = np.broadcast_to(of_keys.max(axis=0), of_keys.shape)
    return np.stack([of_keys, _peaks(_heads(layer, "v", normed, config))])


def balance_cache(layer: Layer, config: DecoderConfig, peaks: Floats) -> None:
    """Make every key and value channel peak near 1, so that one 8-bit scale serves them all. The queries and the
    output projection undo it."""
    of_keys, of_values = peaks.reshape(2, config.kv_heads, config.head_size)
    group = config.heads // config.kv_heads
    _scale_outputs(layer, "k", 1 / of_keys)
    _scale_outputs(layer, "q", np.repeat(of_keys, group, axis=0))
    _scale_outputs(layer, "v", 1 / of_values)
    layer.matrices["o"] = layer.matrices["o"] * np.repeat(of_values, group, axis=0).ravel()


def even_neurons(layer: Layer) -> None:
    """Give every neuron of a gated MLP weights of about one size in `down`, where all of them share each step.
    `up` undoes it, at no cost, as it has a step for each neuron."""
    sizes = np.einsum("oi,oi->i", layer.matrices["down"], layer.matrices["down"])
    sizes = np.sqrt(sizes / (sizes.mean() + 1e-30) + 0.1)
    layer.matrices["down"] = layer.matrices["down"] / sizes
    _scale_outputs(layer, "up", sizes)


def even_basis(matrix: Floats) -> Floats:
    """A square matrix that takes over the directions which all the outputs of `matrix` [inputs, outputs] share.
    What is left of `matrix` after it is smaller, and gets finer steps."""
    sizes, directions = np.linalg.eigh(matrix @ matrix.T)
    sizes = np.maximum(sizes / (sizes.mean() + 1e-30), _QUIETEST_DIRECTION)
    basis: Floats = (directions * sizes**_BASIS_POWER) @ directions.T
    return Rotation(len(basis))(basis)  # Without this its diagonal would dwarf the rest, and take all of its bits.


def _heads(layer: Layer, name: str, normed: Floats, config: DecoderConfig) -> Floats:
    """A projection's result as [heads, tokens, head size], before RoPE."""
    heads = layer.project(name, normed).reshape(len(normed), -1, config.head_size).swapaxes(0, 1)
    return RmsNorm(heads, layer.norms[name], config).output if name in layer.norms else heads


def _key_peaks(keys: Floats, rotated_size: int) -> Floats:
    """Each key channel's peak. RoPE rotates channels in pairs, so a pair's length bounds both at any position."""
    first, second, still = np.split(keys, [rotated_size // 2, rotated_size], axis=-1)
    lengths = np.hypot(first, second)
    return _peaks(np.concatenate([lengths, lengths, still], axis=-1))


def _peaks(heads: Floats) -> Floats:
    """Each channel's peak, [heads, head size]. A short text leaves some low by chance, so the spread counts too."""
    expected = np.abs(heads.mean(axis=1)) + _DEVIATIONS * heads.std(axis=1)
    peaks: Floats = np.maximum(np.abs(heads).max(axis=1), expected)
    return np.maximum(peaks, max(float(peaks.max()) / _MOST_UNEVEN_PEAKS, 1e-6))


def rotate_values(layer: Layer, head_size: int) -> None:
    """Spread each head's loud value channels over all of its channels. The output projection undoes it."""
    rotation = Rotation(head_size)

    def within_heads(array: Floats) -> Floats:
        return rotation(array.reshape(-1, head_size)).reshape(array.shape)

    layer.matrices["v"] = within_heads(layer.matrices["v"].T).T
    layer.matrices["o"] = within_heads(layer.matrices["o"])
    if "v" in layer.biases:
        layer.biases["v"] = within_heads(layer.biases["v"])


def _scale_outputs(layer: Layer, name: str, factors: Floats) -> None:
    """Multiply a projection's outputs by `factors`, [outputs] or [heads, head size], after its norm if it has one."""
    if name in layer.norms:
        layer.norms[name] = layer.norms[name] * factors[0]
        return
    layer.matrices[name] = layer.matrices[name] * factors.reshape(-1, 1)
    if name in layer.biases:
        layer.biases[name] = layer.biases[name] * factors.ravel()
