"""RoPE for the float reference. It reads only the config's numbers, so a fault in the graphs' tables shows."""

import math

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.rope import Rope, RopeSettings


def rotate_by_position(heads: Floats, rope: Rope) -> Floats:
    """Rotate [heads, tokens, head size], taking each pair of channels as a complex number."""
    tokens = heads.shape[1]
    pairs = int(heads.shape[2] * rope.settings.partial_rotary_factor) // 2
    if rope.settings.rope_type == "proportional":
        pairs = heads.shape[2] // 2
    frequencies, gain = _frequencies(rope.settings, rope.max_positions, pairs, tokens)
    phases = gain * np.exp(1j * np.outer(np.arange(tokens), frequencies))
    rotated = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * phases
    return np.concatenate([rotated.real, rotated.imag, heads[..., 2 * pairs :]], axis=-1, dtype=heads.dtype)


def _frequencies(settings: RopeSettings, max_positions: int, pairs: int, tokens: int) -> tuple[Floats, float]:
    """Each pair's radians a position, and the gain of the rotated channels, for a sequence of `tokens` tokens."""
    base = settings.rope_theta ** (-np.arange(pairs) / pairs)
    trained = settings.original_max_position_embeddings
    factor = settings.factor or max_positions / trained
    log_factor = math.log(max(factor, 1))
    match settings.rope_type:
        case "default" | "dynamic":
            # Dynamic scaling starts beyond the longest context that is taken.
            return base, 1.0
        case "linear":
            return base / factor, 1.0
        case "proportional":
            base[int(pairs * settings.partial_rotary_factor) :] = 0
            return base / (settings.factor or 1), 1.0
        case "llama3":
            periods = trained * base / (2 * math.pi)
            kept = np.interp(periods, [settings.low_freq_factor, settings.high_freq_factor], [0, 1])
            return base * kept + base / factor * (1 - kept), 1.0
        case "yarn":
            kept = np.interp(np.arange(pairs), _yarn_ramp(settings, pairs), [1, 0])
            gain = 1 + 0.1 * log_factor
            if settings.mscale and settings.mscale_all_dim:
                gain = (1 + 0.1 * settings.mscale * log_factor) / (1 + 0.1 * settings.mscale_all_dim * log_factor)
            return base * kept + base / factor * (1 - kept), settings.attention_factor or gain
        case "longrope":
            divisors = settings.short_factor
            if tokens > trained:
                divisors = settings.long_factor
            gain = settings.attention_factor or math.sqrt(1 + log_factor / math.log(trained))
            return base / np.array(divisors), gain
    raise NotImplementedError(f"the float reference lacks {settings.rope_type} scaling")


def _yarn_ramp(settings: RopeSettings, pairs: int) -> tuple[float, float]:
    """The last pair that keeps its frequency, and the first that is wholly stretched."""
    periods = np.array([settings.beta_fast, settings.beta_slow])
    wavelengths = settings.original_max_position_embeddings / periods
    start, end = pairs * np.log(wavelengths / (2 * math.pi)) / math.log(settings.rope_theta)
    if settings.truncate:
        start = math.floor(start)
        end = math.ceil(end)
    start = max(start, 0)
    end = min(end, 2 * pairs - 1)
    return start, max(end, start + 1e-3)
