"""Keep finished answers' states, so that a prompt which starts as an earlier one did need not be read whole."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from inlay.models.states import history_bytes, total_bytes
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.generation.spans import PromptItem

MOST_KEPT = 8
MOST_KEPT_BYTES = 256 * 2**20


class CachePool:
    """Idle sequences, for prefix reuse.

    Only whole prefill windows are reused. They hold what a fresh start would, so no answer depends on an earlier one.
    """

    def __init__(self, model: StaticModel) -> None:
        size = total_bytes(model.states, model.context_length) + history_bytes(model.states, model.context_length)
        fitting = MOST_KEPT_BYTES // size
        self._model = model
        self._capacity = min(max(fitting, 1), MOST_KEPT)
        # The one that has been unused for longest comes first.
        self._idle: list[TokenSequence] = []
        # The garbage collector can hand back an abandoned answer's sequence at any moment, in any thread.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def lease(self, prompt: Sequence[PromptItem]) -> Iterator[TokenSequence]:
        """Lend a sequence that holds as much of the prompt's start as can be reused."""
        with self._lock:
            sequence = self._take(prompt)
        sequence.rewind(sequence.reusable_length(prompt, whole_windows=True))
        try:
            yield sequence
        finally:
            with self._lock:
                self._idle.append(sequence)
                surplus = max(len(self._idle) - self._capacity, 0)
                del self._idle[:surplus]

    def close(self) -> None:
        with self._lock:
            self._capacity = 0
            self._idle.clear()

    def _take(self, prompt: Sequence[PromptItem]) -> TokenSequence:
        """The sequence that shares most with the prompt. If none shares any, a new one, or else the longest unused."""
        best = None
        best_length = -1
        for sequence in list(self._idle):
            length = sequence.reusable_length(prompt, whole_windows=True)
            if length > best_length:
                best = sequence
                best_length = length
        has_room = len(self._idle) < self._capacity
        if best is None or (best_length == 0 and has_room):
            return TokenSequence(self._model)
        if best in self._idle:
            self._idle.remove(best)
        return best
