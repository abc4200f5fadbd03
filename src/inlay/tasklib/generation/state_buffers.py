"""One sequence's states, held in memory as the graphs read them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from inlay.graph.arrays import Array, Zeros
from inlay.models.states import MOST_SNAPSHOTS, StateKind, StateSpec, cached_rows


class State(ABC):
    """The memory of one state. `StateSpec` describes each kind."""

    def __init__(self, spec: StateSpec, context_length: int, zeros: Zeros) -> None:
        self.spec = spec
        self._zeros = zeros
        # The number of tokens that the state has taken in.
        self._length = 0
        self._allocate(context_length)

    @abstractmethod
    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        """Take in the `taken` tokens of the step that gave these outputs. The first has the position `start`."""

    @abstractmethod
    def can_rewind(self, length: int) -> bool:
        """Whether the state can become what it was after its first `length` tokens. For 0 it always can."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens, where `can_rewind` allows that."""

    def resize(self, context_length: int) -> None:  # noqa: B027
        """Take the shape that the graphs of this context length read. Only a cache's depends on it."""

    def snapshot(self) -> Array:
        return self._memory.copy()

    def restore(self, snapshot: Array, length: int) -> None:
        np.copyto(self._memory, snapshot)
        self._length = length

    def _allocate(self, context_length: int) -> None:
        # The graphs are fed `tensor` itself, as only that object says that a device can read its memory in place.
        self.tensor = self._zeros(self.spec.input_shape(context_length), self.spec.dtype)
        self._memory = np.asarray(self.tensor)
        if self.spec.zero_point:
            self._memory.fill(self.spec.zero_point)


class _TokenRows(State):
    """A state that has a row for each token. `_rows` shows its memory as [..., tokens, channels] in any layout."""

    def _allocate(self, context_length: int) -> None:
        super()._allocate(context_length)
        if self.spec.layout == "rows":
            self._rows = self._memory
        elif self.spec.layout == "columns":
            self._rows = self._memory.swapaxes(-1, -2)
        else:
            *outer, tokens, channels = self._memory.shape
            self._rows = self._memory.reshape(*outer, channels, tokens).swapaxes(-1, -2)

    @property
    def _capacity(self) -> int:
        return int(self._rows.shape[-2])

    def _new_rows(self, outputs: Mapping[str, Array], taken: slice) -> Array:
        rows = outputs[self.spec.output]
        if self.spec.layout == "columns":
            rows = rows.swapaxes(-1, -2)
        return rows[..., taken, :]


class FullCache(_TokenRows):
    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        new = self._new_rows(outputs, taken)
        self._length = start + new.shape[-2]
        self._rows[..., start : self._length, :] = new

    def can_rewind(self, length: int) -> bool:
        return length <= self._length

    def rewind(self, length: int) -> None:
        self._rows[..., length : self._length, :] = self.spec.zero_point
        self._length = length

    def resize(self, context_length: int) -> None:
        if context_length == self._capacity:
            return
        kept = min(context_length, self._capacity)
        earlier = self._rows
        self._allocate(context_length)
        self._rows[..., :kept, :] = earlier[..., :kept, :]

    def rows(self, start: int, end: int) -> Array:
        return self._rows[..., start:end, :]


class SlidingCache(_TokenRows):
    """The graphs read a ring of the latest rows. The host keeps all of them, or no chat could reuse its start."""

    def __init__(self, spec: StateSpec, context_length: int, zeros: Zeros) -> None:
        super().__init__(spec, context_length, zeros)
        self._history = FullCache(spec.unwindowed(), context_length, np.zeros)

    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        self._history.write(outputs, start, taken)
        self._length = start + self._new_rows(outputs, taken).shape[-2]
        self._show_from(start)

    def can_rewind(self, length: int) -> bool:
        return length <= self._length

    def rewind(self, length: int) -> None:
        if length == self._length:
            return
        self._history.rewind(length)
        self._length = length
        self._memory.fill(self.spec.zero_point)
        self._show_from(0)

    def resize(self, context_length: int) -> None:
        self._history.resize(context_length)
        if cached_rows(self.spec.window, context_length) != self._capacity:
            self._allocate(context_length)
            self._show_from(0)

    def _show_from(self, start: int) -> None:
        """Put the rows from this position on into the ring, as far as it keeps them."""
        first = max(start, self._length - self._capacity)
        places = np.arange(first, self._length) % self._capacity
        self._rows[..., places, :] = self._history.rows(first, self._length)


class WindowState(_TokenRows):
    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        new = self._new_rows(outputs, taken)
        self._length = start + new.shape[-2]
        joined = np.concatenate([self._rows, new], axis=-2)
        self._rows[...] = joined[..., -self._capacity :, :]

    def can_rewind(self, length: int) -> bool:
        if length in (0, self._length):
            return True
        has_every_row = self._length <= self._capacity
        return has_every_row and length < self._length

    def rewind(self, length: int) -> None:
        if length == self._length:
            return
        first = self._capacity - self._length
        kept = self._rows[..., first : first + length, :].copy()
        self._rows[...] = self.spec.zero_point
        self._rows[..., self._capacity - length :, :] = kept
        self._length = length


class RecurrentState(State):
    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        self._length = start + taken.stop
        np.copyto(self._memory, outputs[self.spec.output])

    def can_rewind(self, length: int) -> bool:
        return length in (0, self._length)

    def rewind(self, length: int) -> None:
        if length == 0:
            self._memory.fill(self.spec.zero_point)
        self._length = length


class CrossAttentionState(State):
    def fill(self, encoder_outputs: Mapping[str, Array]) -> None:
        np.copyto(self._memory, encoder_outputs[self.spec.output])

    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        """No token changes it."""

    def can_rewind(self, length: int) -> bool:
        return True

    def rewind(self, length: int) -> None:
        """It holds nothing of any token."""


_CLASSES: dict[StateKind, type[State]] = {
    "full_cache": FullCache,
    "sliding_cache": SlidingCache,
    "window": WindowState,
    "recurrent": RecurrentState,
    "cross_attention": CrossAttentionState,
}


class States:
    """The states of all of a decoder's layers."""

    def __init__(self, specs: Sequence[StateSpec], context_length: int, zeros: Zeros = np.zeros) -> None:
        self._states = [_CLASSES[spec.kind](spec, context_length, zeros) for spec in specs]
        # A state of a fixed size cannot take tokens back. So it is copied now and then, here by the count of tokens.
        self._snapshots: dict[int, dict[State, Array]] = {}

    @property
    def tensors(self) -> dict[str, Array]:
        """The graphs' inputs, by name."""
        return {state.spec.input: state.tensor for state in self._states}

    def resize(self, context_length: int) -> None:
        for state in self._states:
            state.resize(context_length)

    def fill_cross_attention(self, encoder_outputs: Mapping[str, Array]) -> None:
        for state in self._states:
            if isinstance(state, CrossAttentionState):
                state.fill(encoder_outputs)

    def write(self, outputs: Mapping[str, Array], start: int, taken: slice) -> None:
        for state in self._states:
            state.write(outputs, start, taken)

    def take_snapshot(self, length: int) -> None:
        """Make it possible to come back to the states as they are now, after so many tokens."""
        copies = {state: state.snapshot() for state in self._states if state.spec.has_fixed_size}
        self._snapshots[length] = copies
        if len(self._snapshots) > MOST_SNAPSHOTS:
            del self._snapshots[min(self._snapshots)]

    def can_rewind(self, length: int) -> bool:
        return length in self._snapshots or all(state.can_rewind(length) for state in self._states)

    def rewind(self, length: int) -> None:
        if not self.can_rewind(length):
            raise ValueError(f"the states cannot go back to what they were after {length} tokens")
        self._snapshots = {taken: copies for taken, copies in self._snapshots.items() if taken <= length}
        copies = self._snapshots.get(length, {})
        for state in self._states:
            if state in copies:
                state.restore(copies[state], length)
            else:
                state.rewind(length)
