"""The types in which a back end holds the layers' states."""

from dataclasses import dataclass
from typing import Literal

from inlay.models.interface import CacheTensor
from inlay.models.states import StateLayout, StateSpec, StateType, key_value_cache


@dataclass(frozen=True, kw_only=True)
class StateStorage:
    """A block declares its states through this, and so needs to know no back end."""

    cache_dtype: StateType
    key_layout: StateLayout = "rows"
    # These two are for windows and recurrent states.
    dtype: StateType
    zero_point: int = 0

    def key_value_cache(
        self, layer: int, heads: int, head_size: int, window: int | None = None
    ) -> tuple[StateSpec, StateSpec]:
        return key_value_cache(layer, heads, head_size, self.cache_dtype, self.key_layout, window)

    def state(self, kind: Literal["window", "recurrent"], name: str, layer: int, shape: tuple[int, ...]) -> StateSpec:
        """A state of a fixed size, which starts as zeros. `name` tells it from the layer's other states."""
        names = CacheTensor(name, layer)
        return StateSpec(
            kind=kind, input=names.past, output=names.new, shape=shape, dtype=self.dtype, zero_point=self.zero_point
        )


FLOAT_STATES = StateStorage(cache_dtype="float32", dtype="float32")
