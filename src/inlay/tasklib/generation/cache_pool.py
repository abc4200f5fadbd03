"""Keep finished answers' caches, so that a prompt which starts as an earlier one did need not be read whole."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from inlay.tasklib.generation.sequence import StaticModel, TokenSequence

MOST_KEPT = 8
MOST_KEPT_BYTES = 256 * 2**20


class CachePool:
    """Idle caches. Only whole prefill windows are reused: they hold what a fresh start would, so no answer depends
    on what came before it."""

    def __init__(self, model: StaticModel) -> None:
        size = model.cache.bytes_a_token * model.context_length
        self._model = model
        self._room = min(max(MOST_KEPT_BYTES // size, 1), MOST_KEPT)
        self._idle: list[TokenSequence] = []  # the longest unused first
        self._lock = threading.RLock()  # The collector can hand back an abandoned answer's cache at any moment.

    @contextlib.contextmanager
    def lease(self, prompt: Sequence[int]) -> Iterator[TokenSequence]:
        with self._lock:
            sequence = max(list(self._idle), key=lambda each: each.windows_shared_with(prompt), default=None)
            if sequence is None or (not sequence.windows_shared_with(prompt) and len(self._idle) < self._room):
                sequence = TokenSequence(self._model)
            elif sequence in self._idle:
                self._idle.remove(sequence)
        sequence.rewind(sequence.windows_shared_with(prompt))
        try:
            yield sequence
        finally:
            with self._lock:
                self._idle.append(sequence)
                del self._idle[: max(len(self._idle) - self._room, 0)]

    def close(self) -> None:
        with self._lock:
            self._room = 0
            self._idle.clear()
