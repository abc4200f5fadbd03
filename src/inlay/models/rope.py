"""Rotary position embeddings, and the scalings that stretch them to longer contexts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from inlay.graph.arrays import Floats


class RopeSettings(BaseModel):
    """The `rope_parameters` of a config. A key that is not here is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: float = Field(10000.0, gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    original_max_position_embeddings: int = Field(gt=1)
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.rope_type in ("linear", "llama3") and self.factor is None:
            raise ValueError(f'{self.rope_type} scaling needs a "factor"')
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError('"high_freq_factor" must be above "low_freq_factor"')
        return self


@dataclass(frozen=True)
class RopeTable:
    """Both are [positions, pairs]."""

    cos: Floats
    sin: Floats

    def widened(self, context_length: int, head_size: int) -> tuple[Floats, Floats]:
        """`cos` and `sin`, [context, head size], such that rotated = x * cos + swap_halves(x) * sin."""
        cos = self.cos[:context_length]
        sin = self.sin[:context_length]
        # The channels that are not rotated have a cosine of 1 and a sine of 0.
        still = (len(cos), head_size - 2 * cos.shape[1])
        wide_cos = np.hstack([cos, cos, np.ones(still)])
        wide_sin = np.hstack([-sin, sin, np.zeros(still)])
        return wide_cos.astype(np.float32), wide_sin.astype(np.float32)


@dataclass(frozen=True)
class TabledRope:
    """RoPE as an export holds it: worked out already, in one table or in LongRoPE's two."""

    head_size: int
    short: RopeTable
    long: RopeTable | None = None

    @property
    def rotated_size(self) -> int:
        return 2 * int(self.short.cos.shape[1])

    @property
    def max_positions(self) -> int:
        return len((self.long or self.short).cos)

    @property
    def short_factors_end(self) -> int | None:
        if self.long is None:
            return None
        return len(self.short.cos)

    def tables(self, context_length: int) -> tuple[Floats, Floats]:
        table = self.short
        if self.long and context_length > len(self.short.cos):
            table = self.long
        return table.widened(context_length, self.head_size)


@dataclass(frozen=True)
class Rope:
    settings: RopeSettings
    head_size: int
    max_positions: int

    @property
    def rotated_size(self) -> int:
        """How many of a head's channels are rotated. Channel i pairs with channel i + rotated_size / 2."""
        if self.settings.rope_type == "proportional":
            return self.head_size
        return int(self.head_size * self.settings.partial_rotary_factor)

    @property
    def short_factors_end(self) -> int | None:
        """The longest sequence for which LongRoPE uses its short factors. None for every other scaling."""
        if self.settings.rope_type != "longrope":
            return None
        return self.settings.original_max_position_embeddings

    def tables(self, context_length: int) -> tuple[Floats, Floats]:
        size = self.rotated_size
        unscaled = self.settings.rope_theta ** -(np.arange(0, size, 2) / size)
        frequencies, gain = SCALINGS[self.settings.rope_type](self, unscaled, context_length)
        angles = np.outer(np.arange(context_length), frequencies)
        return RopeTable(np.cos(angles) * gain, np.sin(angles) * gain).widened(context_length, self.head_size)

    @property
    def stretch(self) -> float:
        return self.settings.factor or self.max_positions / self.settings.original_max_position_embeddings


def _unscaled(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    return frequencies, 1.0


def _linear(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    return frequencies / rope.stretch, 1.0


def _proportional(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    """The channels are paired as if all were rotated, and the slowest pairs then stand still."""
    turning = int(rope.settings.partial_rotary_factor * rope.head_size) // 2
    return np.where(np.arange(len(frequencies)) < turning, frequencies / (rope.settings.factor or 1), 0), 1.0


def _blend(frequencies: Floats, stretch: float, stretched_share: Floats) -> Floats:
    share = np.clip(stretched_share, 0, 1)
    return frequencies * (1 - share + share / stretch)


def _llama3(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    settings = rope.settings
    periods = frequencies * settings.original_max_position_embeddings / (2 * math.pi)
    share = (settings.high_freq_factor - periods) / (settings.high_freq_factor - settings.low_freq_factor)
    return _blend(frequencies, rope.stretch, share), 1.0


def _yarn(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    settings = rope.settings
    size = rope.rotated_size

    def pair_that_makes(periods: float) -> float:
        inverse_frequency = settings.original_max_position_embeddings / (2 * math.pi * periods)
        return size / 2 * math.log(inverse_frequency, settings.rope_theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.stretch, 1))

    first = pair_that_makes(settings.beta_fast)
    last = pair_that_makes(settings.beta_slow)
    if settings.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    ramp_length = (last - first) or 1e-3
    share = (np.arange(size // 2, dtype=np.float64) - first) / ramp_length
    usual_gain = gain(1)
    if settings.mscale and settings.mscale_all_dim:
        usual_gain = gain(settings.mscale) / gain(settings.mscale_all_dim)
    return _blend(frequencies, rope.stretch, share), settings.attention_factor or usual_gain


def _longrope(rope: Rope, frequencies: Floats, context_length: int) -> tuple[Floats, float]:
    settings = rope.settings
    factors = settings.short_factor
    if context_length > settings.original_max_position_embeddings:
        factors = settings.long_factor
    usual_gain = math.sqrt(1 + math.log(max(rope.stretch, 1), settings.original_max_position_embeddings))
    return frequencies / np.array(factors), settings.attention_factor or usual_gain


SCALINGS: dict[str, Callable[[Rope, Floats, int], tuple[Floats, float]]] = {
    "default": _unscaled,
    # Dynamic scaling starts beyond max_position_embeddings, and a context that long is refused.
    "dynamic": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
