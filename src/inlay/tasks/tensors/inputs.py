"""Check a run's inputs against what the bundle was built for."""

import math
import warnings

import numpy as np

from inlay.backends.loader import LoadedComponent
from inlay.bundle.manifest import StoredComponent
from inlay.errors import InputError
from inlay.graph.arrays import Array

_INT32 = np.iinfo(np.int32)
# 16-bit activations have half their range again as headroom, so a value is surely clipped only beyond that.
_HEADROOM = 0.5


class RangeWarning(UserWarning):
    """An input lies well outside the range that the bundle was calibrated on."""


def beyond_calibration(component: StoredComponent, name: str, seen: tuple[float, float]) -> str | None:
    """A sentence on an input whose values lie well outside their calibrated range, if they do."""
    calibrated = next((tensor.calibrated for tensor in component.inputs if tensor.name == name), None)
    if calibrated is None:
        return None
    low, high = calibrated
    least, most = seen
    room = _HEADROOM * (max(high, 0) - min(low, 0))
    if min(low, 0) - room <= least and most <= max(high, 0) + room:
        return None
    return (
        f'Input "{name}" ranges from {least:.3g} to {most:.3g}, '
        f"and was calibrated from {low:.3g} to {high:.3g}. "
        "Check its preprocessing, or build again with such samples."
    )


class InputGuard:
    """Refuses what the chip cannot hold, and warns once of each input that it will clip."""

    def __init__(self, component: LoadedComponent) -> None:
        self._stored = component.stored
        on_chip = (
            session for stage, session in zip(self._stored.stages, component.stages, strict=True) if not stage.on_host
        )
        self._on_chip = {name for session in on_chip for name in session.input_shapes}
        self._warned: set[str] = set()

    def check(self, name: str, array: Array) -> None:
        is_wide = array.dtype.kind in "iu" and array.itemsize == 8 and name in self._on_chip
        if not array.size or not (array.dtype.kind == "f" or is_wide):
            return
        seen = array.min().item(), array.max().item()
        if math.isnan(seen[0]):
            raise InputError(f'input "{name}" holds NaN, for which the NPU has no value.', "mend its preprocessing")
        if is_wide and not _INT32.min <= seen[0] <= seen[1] <= _INT32.max:
            raise InputError(
                f'input "{name}" reaches {max(seen, key=abs):,}, and the NPU holds integers in 32 bits.',
                'keep the nodes that read it on the CPU, with place = "cpu" in a --recipe',
            )
        if name not in self._warned and (sentence := beyond_calibration(self._stored, name, seen)):
            self._warned.add(name)
            warnings.warn(sentence, RangeWarning, stacklevel=4)
