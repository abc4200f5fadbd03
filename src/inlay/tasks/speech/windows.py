"""Cut a recording of any length into windows, at its pauses, and tell those that hold no speech."""

from collections.abc import Iterable

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.whisper.features import HOP, RATE, log_mel

_PAUSE = RATE // 5
_LEAST_GAP = 2 * RATE
_BANDS = 8
_SPAN = RATE // 10
_LEAST_LOUD_SPANS = 2
# A change of sound is a rise by at least so many decades of power.
_LEAST_RISE = 0.5


class Windows:
    """Holds little more than one window, however long the recording is."""

    def __init__(self, blocks: Iterable[Floats], size: int) -> None:
        self._blocks = iter(blocks)
        self._size = size
        self._held = np.zeros(0, np.float32)
        # The next window starts at this sample.
        self.start = 0

    def next(self, size: int | None = None) -> Floats:
        """The samples from `start` on, of which there are none at the end.

        Where more follow than a window holds, or than a smaller `size`, the window ends in the quietest moment of its
        last third, so that no word is cut in two.
        """
        size = size or self._size
        pieces = [self._held]
        length = len(self._held)
        while length <= size:
            block = next(self._blocks, None)
            if block is None:
                break
            pieces.append(block)
            length += len(block)
        self._held = np.concatenate(pieces)
        before_gap = _end_before_a_gap(self._held[:size])
        if before_gap:
            return self._held[:before_gap]
        if length <= size:
            return self._held
        # The search goes backwards, so that of equal pauses the last is taken.
        backwards = self._held[size * 2 // 3 : size][::-1]
        # Differences leave out rumble, and lift the quiet hiss of an "s".
        energy = np.square(np.diff(backwards), dtype=np.float64).cumsum()
        quietest = int((energy[_PAUSE:] - energy[:-_PAUSE]).argmin())
        return self._held[: size - quietest - _PAUSE // 2]

    def advance(self, samples: int) -> None:
        self._held = self._held[samples:]
        self.start += samples


def _end_before_a_gap(samples: Floats) -> int:
    """Where to end a window in which the sound stops altogether and later goes on, or 0 if it has no such gap.

    Whisper would let the next segment start where the last one ended, so its subtitle would come that much early.
    """
    sounding = np.flatnonzero(samples)
    gaps = np.flatnonzero(np.diff(sounding) > _LEAST_GAP)
    if len(gaps) == 0:
        return 0
    return int(sounding[gaps[0]]) + _PAUSE


def is_steady(samples: Floats) -> bool:
    """Whether no band of frequencies ever rises above its own floor, as in silence, hiss or hum at any loudness.

    Whisper hears words in those, and is often sure of them.
    """
    if len(samples) < _LEAST_LOUD_SPANS * _SPAN or not samples.any():
        return True
    levels = np.sort(_levels(samples), axis=1)
    loud = levels[:, -_LEAST_LOUD_SPANS]
    floor = levels[:, levels.shape[1] // 10]
    return bool((loud - floor < _LEAST_RISE).all())


def silent_opening(samples: Floats) -> int:
    """How many samples of a gap come before the sound, or 0 if there is no sound."""
    sounding = np.flatnonzero(samples)
    if len(sounding) == 0:
        return 0
    return int(sounding[0])


def steady_opening(samples: Floats) -> int:
    """How many samples at the start can be passed over, as the sound does not change in them.

    Whisper must start its first segment within a second, however much later the speech does.
    """
    if is_steady(samples):
        return len(samples)
    levels = _levels(samples)
    spread = np.maximum.accumulate(levels, axis=1) - np.minimum.accumulate(levels, axis=1)
    first_change = _SPAN * int((spread >= _LEAST_RISE).any(axis=0).argmax())
    if first_change <= RATE:
        return 0
    return first_change - RATE // 2


def _levels(samples: Floats) -> Floats:
    """The level of each band in each span. It is that of the differences, as rumble would leak into every band."""
    spans = len(samples) // _SPAN
    bins = log_mel(np.diff(samples[: spans * _SPAN], prepend=samples[0]), 10 * _BANDS)
    levels: Floats = bins.reshape(_BANDS, -1, spans, _SPAN // HOP).mean(axis=(1, 3))
    return levels
