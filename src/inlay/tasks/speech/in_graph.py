"""From samples of sound to what Whisper's decoder attends to, as the graph of an export."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from inlay.models.whisper.features import DECADES_KEPT, FFT, HANN, HOP, LEAST_POWER, RATE, mel_filters
from inlay.models.whisper.interface import FEATURES
from inlay.tasks.speech.settings import SpeechSettings

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph, RunNetwork

SAMPLES = "samples"


def write_encoding(settings: SpeechSettings, host: HostGraph, run_network: RunNetwork) -> None:
    meaning = f"Up to {settings.window_seconds:g} seconds of one channel, at {RATE:,} Hz, from -1 to 1."
    samples = host.input(SAMPLES, np.float32, [SAMPLES], meaning)
    fault = f"a window holds at most {settings.window:,} samples"
    samples = samples.checked(samples.size(0) <= settings.window, fault).finite("the sound holds NaN or infinity")
    features = _features(samples, settings.mel_bins, settings.window)
    shape = 1, settings.mel_bins, settings.window // HOP
    host.output("log_mel", features, shape, "Whisper's features.", is_steady=True)
    for output in run_network({FEATURES: features}).values():
        host.pass_on(output, "The encoder's keys or values, for the decoder's input of this name.")


def _features(samples: Expr, bins: int, window: int) -> Expr:
    """The transform is a matrix, as ONNX Runtime's STFT is slow for a length that is no power of two."""
    graph = samples.graph
    whole = samples.pad([0], [window - samples.size(0)]).astype(np.float64)
    padded = whole.op("Pad", graph.sizes(FFT // 2, FFT // 2), mode="reflect")
    starts = graph.tensor(np.arange(0, window, HOP)[:, None], np.int64)
    frames = padded[starts + np.arange(FFT)] * HANN
    angles = whole.like(np.arange(FFT)[:, None]) * (np.arange(FFT // 2 + 1) * (2 * math.pi / FFT))
    real = frames @ (angles + math.pi / 2).op("Sin")
    imaginary = frames @ angles.op("Sin")
    power = (real * real + imaginary * imaginary) @ mel_filters(bins).T
    levels = (power.at_least(LEAST_POWER).op("Log") / math.log(10)).astype(np.float32).transpose(1, 0)
    return (levels.at_least(levels.max() - DECADES_KEPT) / 4 + 1)[None]
