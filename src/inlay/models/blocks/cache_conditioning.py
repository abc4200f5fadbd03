"""Change attention's weights so that it computes the same from keys and values that 8 bits can hold."""

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.blocks.arithmetic import RmsNorm
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings
from inlay.models.rotation import Rotation

# A channel that calibration left nearly silent may not stay so.
_MOST_UNEVEN_PEAKS = 64
_DEVIATIONS = 4.5


def rotate_values(layer: Layer, head_size: int) -> None:
    """Spread each head's loud value channels over all of its channels. The output projection undoes it."""
    rotation = Rotation(head_size)

    def within_heads(array: Floats) -> Floats:
        return rotation(array.reshape(-1, head_size)).reshape(array.shape)

    layer.matrices["o"] = within_heads(layer.matrices["o"])
    # A layer that borrows its values has them rotated by their lender.
    if "v" in layer.matrices:
        layer.matrices["v"] = within_heads(layer.matrices["v"].T).T
    if "v" in layer.biases:
        layer.biases["v"] = within_heads(layer.biases["v"])


def cache_peaks(layer: Layer, settings: LayerSettings, stream: Floats) -> Floats:
    """The peak of each channel of the keys and of the values, [2, KV heads, head size].

    `stream` is [tokens, hidden], in the basis that `layer` reads.
    """
    normed = RmsNorm(stream, None, settings.norm_epsilon).output
    of_keys = _key_peaks(_heads(layer, settings, "k", normed), settings.rotated_size)
    of_values = _peaks(_heads(layer, settings, "v", normed))
    peaks = np.stack([of_keys, of_values])
    for projection, of_heads in zip("kv", peaks, strict=True):
        if projection in layer.norms:
            # One norm serves every head, so they must share their peaks.
            of_heads[:] = of_heads.max(axis=0)
    return peaks


def balance_cache(layer: Layer, settings: LayerSettings, peaks: Floats) -> None:
    """Make every key and value channel peak near 1, so that one 8-bit scale serves them all. The queries and the
    output projection undo it."""
    of_keys, of_values = peaks.reshape(2, settings.kv_heads, settings.head_size)
    if settings.cache_of is None:
        layer.scale_outputs("k", 1 / of_keys)
        layer.scale_outputs("v", 1 / of_values)
    layer.scale_outputs("q", np.repeat(of_keys, settings.group_size, axis=0))
    layer.matrices["o"] = layer.matrices["o"] * np.repeat(of_values, settings.group_size, axis=0).ravel()


def _heads(layer: Layer, settings: LayerSettings, projection: str, normed: Floats) -> Floats:
    """A projection's result as [heads, tokens, head size], before RoPE."""
    rows = layer.project(projection, normed)
    heads = rows.reshape(len(normed), -1, settings.head_size).swapaxes(0, 1)
    if projection in layer.norms:
        return RmsNorm(heads, layer.norms[projection], settings.norm_epsilon).output
    return heads


def _key_peaks(keys: Floats, rotated_size: int) -> Floats:
    """Each key channel's peak. RoPE rotates channels in pairs, so a pair's length bounds both at any position."""
    first, second, still = np.split(keys, [rotated_size // 2, rotated_size], axis=-1)
    lengths = np.hypot(first, second)
    return _peaks(np.concatenate([lengths, lengths, still], axis=-1))


def _peaks(heads: Floats) -> Floats:
    """Each channel's peak, [heads, head size]. A short text leaves some low by chance, so the spread counts too."""
    expected = np.abs(heads.mean(axis=1)) + _DEVIATIONS * heads.std(axis=1)
    peaks: Floats = np.maximum(np.abs(heads).max(axis=1), expected)
    least = max(float(peaks.max()) / _MOST_UNEVEN_PEAKS, 1e-6)
    return np.maximum(peaks, least)
