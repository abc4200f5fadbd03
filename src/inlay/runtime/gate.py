"""Let runs in until the session closes, and let closing wait for those that are in."""

import os
import threading

from inlay.errors import InputError


class Gate:
    """A context manager around each run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._emptied = threading.Condition(self._lock)
        self._inside = 0
        self._is_closed = False
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that opened the session."""
        return os.getpid() != self._process

    def __enter__(self) -> None:
        if self.is_inherited:
            raise InputError(
                "the session was opened before this process was forked, and a fork does not copy its threads.",
                "open a Session in each process",
            )
        with self._lock:
            if self._is_closed:
                raise InputError("the session is closed.", "open a new Session")
            self._inside += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._is_closed:
                self._emptied.notify_all()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._emptied.wait_for(lambda: not self._inside)
