"""Check a run's inputs against what the bundle was built for."""

import math
import threading
import warnings
from dataclasses import dataclass

import numpy as np

from inlay.backends.loader import LoadedComponent
from inlay.bundle.manifest import StoredComponent, StoredTensor
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.closeness import sqnr_db
from inlay.graph.ranges import Range

_INT32 = np.iinfo(np.int32)
# Further than this beyond its calibrated range, an input overruns even the headroom of the 16-bit layers behind it.
_HEADROOM = 0.5
# This is what `auto` allows the whole model to lose.
_HARMLESS_DB = 30.0


class RangeWarning(UserWarning):
    """An input lies so far outside the range that the bundle holds that the answer changes."""


@dataclass
class _Excess:
    seen: Range
    samples: int = 1


class RangeWatch:
    """Counts the samples of each of a component's inputs that lie outside its range, for any number of threads."""

    def __init__(self, component: StoredComponent) -> None:
        self._tensors = {tensor.name: tensor for tensor in component.inputs}
        self._excesses: dict[str, _Excess] = {}
        self._updating = threading.Lock()

    def add(self, name: str, array: Array, seen: Range) -> int:
        """Look at one sample of an input, whose extremes are `seen`.

        Returns its number among the samples that lay outside the range, or 0 if it lies inside.
        """
        tensor = self._tensors[name]
        if not _is_far_from_calibration(tensor, seen) and not _is_clipped(tensor, array, seen):
            return 0
        with self._updating:
            excess = self._excesses.get(name)
            if excess is None:
                excess = _Excess(seen)
                self._excesses[name] = excess
            else:
                excess.seen = excess.seen.union(seen)
                excess.samples += 1
            return excess.samples

    def sentence(self, name: str) -> str:
        tensor = self._tensors[name]
        excess = self._excesses[name]
        if tensor.calibrated:
            low, high = tensor.calibrated
            expected = f"was calibrated from {low:.3g} to {high:.3g}"
            step = "or build again with such samples"
        else:
            low, high = _held_range(tensor)
            expected = f"the quantized model holds it from {low:.3g} to {high:.3g}"
            step = "or quantize the float model on such samples"
        if excess.samples == 1:
            samples = "One sample was"
        else:
            samples = f"{excess.samples:,} samples were"
        return (
            f'Input "{name}" ranges from {excess.seen.low:.3g} to {excess.seen.high:.3g}, and {expected}. '
            f"{samples} beyond that, and more bits would not help. Check its preprocessing, {step}."
        )

    def sentences(self) -> list[str]:
        return [self.sentence(name) for name in list(self._excesses)]


def _is_far_from_calibration(tensor: StoredTensor, seen: Range) -> bool:
    if tensor.calibrated is None:
        return False
    low = min(tensor.calibrated[0], 0)
    high = max(tensor.calibrated[1], 0)
    room = _HEADROOM * (high - low)
    return seen.low < low - room or seen.high > high + room


def _is_clipped(tensor: StoredTensor, array: Array, seen: Range) -> bool:
    low, high = _held_range(tensor)
    if low <= seen.low and seen.high <= high:
        return False
    return sqnr_db(array.clip(low, high), array) < _HARMLESS_DB


def _held_range(tensor: StoredTensor) -> Range:
    """The range of the input's integers. A bundle that does not give it may still have those of its source."""
    integers = tensor.integers
    if integers and tensor.lowest is None and tensor.highest is None:
        limits = np.iinfo(integers.dtype)
        low = integers.scale * (limits.min - integers.zero_point)
        high = integers.scale * (limits.max - integers.zero_point)
        return Range(low, high)

    low = -math.inf
    high = math.inf
    if tensor.lowest is not None:
        low = tensor.lowest
    if tensor.highest is not None:
        high = tensor.highest
    return Range(low, high)


class InputGuard:
    """Refuses what the chip cannot hold, and warns of what it will clip."""

    def __init__(self, component: LoadedComponent) -> None:
        self._on_chip: set[str] = set()
        for stage, session in zip(component.stored.stages, component.stages, strict=True):
            if not stage.on_host:
                self._on_chip.update(session.input_shapes)
        self.watch = RangeWatch(component.stored)

    def check(self, name: str, array: Array) -> None:
        is_float = array.dtype.kind == "f"
        is_int64_on_chip = array.dtype.kind in "iu" and array.itemsize == 8 and name in self._on_chip
        if not array.size or not (is_float or is_int64_on_chip):
            return
        seen = Range(array.min().item(), array.max().item())
        if math.isnan(seen.low):
            raise InputError(f'input "{name}" holds NaN, for which the NPU has no value.', "mend its preprocessing")
        if is_int64_on_chip and not _INT32.min <= seen.low <= seen.high <= _INT32.max:
            raise InputError(
                f'input "{name}" reaches {max(seen, key=abs):,}, and the NPU holds integers in 32 bits.',
                'keep the nodes that read it on the CPU, with place = "cpu" in a --recipe',
            )
        number = self.watch.add(name, array, seen)
        # Warn of the 1st, the 10th, the 100th and so on, so that a fault that lasts is seen again and floods no log.
        if number and math.log10(number).is_integer():
            warnings.warn(self.watch.sentence(name), RangeWarning, stacklevel=4)
