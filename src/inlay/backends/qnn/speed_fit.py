"""From the compiler's estimate, or a decoder's sizes, to time on a Snapdragon, as fitted to Qualcomm's measurements.

`benchmarks/on_chip.py` makes the fit, and docs/internals/speed.md has its method.
"""

import functools
import math
import tomllib
from importlib import resources
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from inlay.backends.qnn.spec import REFERENCE_SOC_MODEL, Hexagon
from inlay.backends.speeds import DecoderWork
from inlay.results import Ranged

FIT_FILE = "speed_fit.toml"
# Qualcomm times its prompts in windows of so many tokens.
MEASURED_WINDOW = 128
_BILLION = 1e9


class GraphWork(NamedTuple):
    # This is the compiler's estimate for the reference chip.
    estimated_ms: float
    # The graph's inputs and outputs have so many bytes.
    edge_bytes: int


class _Fitted(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # About nine in ten measurements that the fit had not seen lay within this factor of its estimate.
    spread: float


class ReferenceFit(_Fitted):
    """From the compiler's milliseconds to those measured on the chip that it simulates.

    The compiler charges a byte of input as a byte of weights, and a device takes longer over it.
    """

    fixed_ms: float
    factor: float
    ms_a_gb_of_edges: float

    def milliseconds(self, work: GraphWork) -> float:
        of_edges = self.ms_a_gb_of_edges * work.edge_bytes / _BILLION
        return self.fixed_ms + self.factor * work.estimated_ms + of_edges


class GraphFit(_Fitted):
    """From the reference chip's milliseconds to another's. A chip with little VTCM falls behind on larger graphs."""

    scale: float
    power: float

    def milliseconds(self, reference_ms: float) -> float:
        return self.scale * math.pow(reference_ms, self.power)


class DecoderFit(_Fitted):
    """A step takes the time of reading its bytes. Each token of a window adds that of its own arithmetic."""

    step_ms: float
    ms_a_gb_of_weights: float
    ms_a_gb_of_cache: float
    # These three are for a window of `MEASURED_WINDOW` tokens.
    window_ms: float
    ms_a_billion_weights: float
    ms_a_billion_scores: float

    def step_milliseconds(self, work: DecoderWork) -> float:
        of_weights = self.ms_a_gb_of_weights * work.weight_bytes / _BILLION
        of_cache = self.ms_a_gb_of_cache * work.cache_bytes / _BILLION
        return self.step_ms + of_weights + of_cache

    def window_milliseconds(self, work: DecoderWork) -> float:
        of_weights = self.ms_a_billion_weights * work.layer_weights / _BILLION
        of_scores = self.ms_a_billion_scores * work.scores / _BILLION
        arithmetic = (self.window_ms + of_weights + of_scores) * work.prefill_length / MEASURED_WINDOW
        return self.step_milliseconds(work) + arithmetic


class ChipFit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    soc_model: int
    htp_arch: int
    vtcm_mb: int
    integer: GraphFit
    fp16: GraphFit | None = None
    decoder: DecoderFit | None = None


class Fit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    reference: ReferenceFit
    # This is for a chip that was not measured, and takes the figures of a like one.
    like_chip_spread: float
    # This is for a decoder on a chip where only other graphs were measured.
    like_decoder_spread: float
    chips: tuple[ChipFit, ...]

    def of_chip(self, chip: Hexagon) -> ChipFit | None:
        """The chip's own fit, or that of a like chip: one with its architecture and VTCM. Others can be 7 times off."""
        own = [fit for fit in self.chips if fit.soc_model == chip.soc_model]
        alike = [fit for fit in self.chips if (fit.htp_arch, fit.vtcm_mb) == (chip.htp_arch, chip.vtcm_mb)]
        return next(iter([*own, *alike]), None)

    def graph_milliseconds(self, chip: Hexagon, work: GraphWork, *, in_fp16: bool) -> Ranged:
        """The time of one stage."""
        nearest = self.of_chip(chip)
        assert nearest is not None
        fit = nearest.integer
        if in_fp16 and nearest.fp16:
            fit = nearest.fp16
        milliseconds = fit.milliseconds(self.reference.milliseconds(work))
        return _ranged(milliseconds, self.reference.spread, fit.spread, self._spread_of_likeness(chip, nearest))

    def decoder_rates(self, chip: Hexagon, work: DecoderWork) -> tuple[Ranged, Ranged]:
        """The tokens a second that are decoded, and those of a prompt that are read."""
        nearest = self.of_chip(chip)
        assert nearest is not None
        spreads = [self._spread_of_likeness(chip, nearest)]
        slowdown = 1.0
        fit = nearest.decoder
        if fit is None:
            (reference,) = [other for other in self.chips if other.soc_model == REFERENCE_SOC_MODEL]
            fit = reference.decoder
            slowdown = nearest.integer.scale
            spreads.append(self.like_decoder_spread)
        assert fit is not None
        decoded = 1000 / (slowdown * fit.step_milliseconds(work))
        read = 1000 * work.prefill_length / (slowdown * fit.window_milliseconds(work))
        return _ranged(decoded, fit.spread, *spreads), _ranged(read, fit.spread, *spreads)

    def _spread_of_likeness(self, chip: Hexagon, nearest: ChipFit) -> float:
        if nearest.soc_model == chip.soc_model:
            return 1.0
        return self.like_chip_spread


@functools.cache
def stored_fit() -> Fit:
    text = resources.files(__package__).joinpath(FIT_FILE).read_text(encoding="utf-8")
    return Fit.model_validate(tomllib.loads(text))


def _ranged(value: float, *spreads: float) -> Ranged:
    """The spreads are of independent errors, so their logarithms add as squares."""
    spread = math.exp(math.hypot(*[math.log(factor) for factor in spreads]))
    return Ranged(_three_digits(value), _three_digits(value / spread), _three_digits(value * spread))


def _three_digits(number: float) -> float:
    return float(f"{number:.3g}")
