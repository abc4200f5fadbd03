"""A made-up sound, for a build that needs one. Noise would not do: the encoder magnifies any rounding of it."""

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.whisper.features import RATE


def hum_in_syllables(window: int) -> Floats:
    """A voiced hum of three seconds, or of as many samples as the window holds."""
    time = np.arange(min(3 * RATE, window)) / RATE
    hum = sum(np.sin(2 * np.pi * 140 * overtone * time) / overtone for overtone in range(1, 20))
    syllables = np.sin(4 * np.pi * time) ** 2
    sound: Floats = (0.1 * hum * syllables).astype(np.float32)
    return sound
