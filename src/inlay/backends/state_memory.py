"""Where the inputs lie that are fed again and again, such as a decoder's cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array


@dataclass(frozen=True)
class CacheState:
    """Whether the NPU reads a session's caches in place. If not, `reason` says why."""

    shared: bool
    reason: str | None = None


class StateMemory:
    """Ordinary memory. A back end whose chip can read some memory in place derives its own."""

    def __init__(self, reason: str | None = "only a Snapdragon's NPU reads the host's memory in place") -> None:
        self.state = CacheState(shared=reason is None, reason=reason)

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        return np.zeros(shape, dtype)
