"""Change an attention's weights so that 8 bits hold its keys and values well. Its result stays the same."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.cpu import CpuModel

# A few samples do not show a channel's extremes, so its range is also judged from its spread.
_DEVIATIONS = 4.5
_HEADROOM = 1.1


class ChannelStatistics:
    """What has been seen of each channel of one projection's result."""

    def __init__(self, width: int) -> None:
        self._count = 0
        self._sum = np.zeros(width)
        self._squares = np.zeros(width)
        self._least = np.full(width, np.inf)
        self._most = np.full(width, -np.inf)

    def add(self, rows: Array) -> None:
        rows = rows.reshape(-1, len(self._sum)).astype(np.float64)
        self._count += len(rows)
        self._sum += rows.sum(axis=0)
        self._squares += np.square(rows).sum(axis=0)
        self._least = np.minimum(self._least, rows.min(axis=0))
        self._most = np.maximum(self._most, rows.max(axis=0))

    def centre_and_half_range(self) -> tuple[Floats, Floats]:
        mean = self._sum / self._count
        deviation = np.sqrt(np.maximum(self._squares / self._count - mean**2, 0))
        low = np.minimum(self._least, mean - _DEVIATIONS * deviation)
        high = np.maximum(self._most, mean + _DEVIATIONS * deviation)
        half_range = _HEADROOM * (high - low) / 2
        # A channel that was quiet here may not be elsewhere.
        least = np.median(half_range) / 4
        if least == 0:
            least = 1
        half_range = np.maximum(half_range, least)
        return ((low + high) / 2).astype(np.float32), half_range.astype(np.float32)


def watching(
    model: ir.Model, seen: Mapping[str, ChannelStatistics]
) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """The model as a graph that adds each of these tensors to its statistics."""
    for node in model.graph:
        for value in node.outputs:
            if value.name in seen:
                model.graph.outputs.append(value)
    session = CpuModel(model)

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = dict(session.run(inputs))
        for name in seen.keys() & outputs.keys():
            seen[name].add(outputs.pop(name))
        return outputs

    return run


def condition(weights: dict[str, Floats], module: str, keys: ChannelStatistics, values: ChannelStatistics) -> None:
    """Bring every channel of the keys and the values to within -1 and 1.

    A softmax ignores a shift of all the keys, and its probabilities sum to 1, so a shift of the values comes out whole.
    """
    centre, half_range = keys.centre_and_half_range()
    _rescale(weights, f"{module}.k_proj", centre, 1 / half_range)
    _rescale(weights, f"{module}.q_proj", np.zeros_like(centre), half_range)
    centre, half_range = values.centre_and_half_range()
    _rescale(weights, f"{module}.v_proj", centre, 1 / half_range)
    out = f"{module}.out_proj"
    weights[f"{out}.bias"] = weights[f"{out}.bias"] + weights[f"{out}.weight"] @ centre
    weights[f"{out}.weight"] = weights[f"{out}.weight"] * half_range


def _rescale(weights: dict[str, Floats], projection: str, centre: Floats, factors: Floats) -> None:
    weights[f"{projection}.weight"] = weights[f"{projection}.weight"] * factors[:, None]
    weights[f"{projection}.bias"] = (weights.get(f"{projection}.bias", 0) - centre) * factors
