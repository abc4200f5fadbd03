"""The log-mel spectrogram that Whisper was trained on."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inlay.graph.arrays import Floats

RATE = 16_000
HOP = 160
FFT = 400
# This is the periodic window, and not the symmetric one.
HANN = np.hanning(FFT + 1)[:-1]
LEAST_POWER = 1e-10
# What lies more than so many decades below the window's loudest value is raised to that level.
DECADES_KEPT = 8


def log_mel(samples: Floats, bins: int) -> Floats:
    """The power in each band, as its logarithm to base 10: [bins, frames]."""
    padded = np.pad(samples, FFT // 2, "reflect")
    frames = sliding_window_view(padded, FFT)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * HANN)) ** 2
    levels: Floats = np.log10(np.maximum(mel_filters(bins) @ power.T, LEAST_POWER)).astype(np.float32)
    return levels


def features(samples: Floats, bins: int, window: int) -> Floats:
    """The encoder's input, for up to `window` samples: [1, bins, frames]."""
    levels = log_mel(np.pad(samples, (0, window - len(samples))), bins)
    scaled: Floats = np.maximum(levels, levels.max() - DECADES_KEPT)[None] / 4 + 1
    return scaled


@functools.cache
def mel_filters(bins: int) -> Floats:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(FFT, 1 / RATE)
    filters = []
    for low, centre, high in sliding_window_view(edges, 3):
        filters.append(np.interp(hertz, [low, centre, high], [0, 2 / (high - low), 0]))
    return np.array(filters)
