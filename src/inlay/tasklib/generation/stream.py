"""Work that is done as its results are read."""

import asyncio
import threading
from collections.abc import Generator, Iterator
from typing import Protocol, Self, TypeVar

Piece = TypeVar("Piece")


class Cancellable(Protocol):
    # The generator looks at this between its steps.
    is_cancelled: bool


class Stream(Iterator[Piece]):
    """Yields its pieces to `for` or to `async for`. Dropping it, or `cancel`, ends it at once."""

    def __init__(self, pieces: Generator[Piece], state: Cancellable) -> None:
        # The generator sees the state and never this object, so that no cycle keeps an abandoned one alive.
        self._pieces = pieces
        self._state = state
        self._advancing = threading.Lock()

    def cancel(self, *, wait: bool = False) -> None:
        """End it, from any thread. A step that another thread is making ends first; `wait` waits for that."""
        self._state.is_cancelled = True
        if self._advancing.acquire(blocking=wait):
            try:
                self._end()
            finally:
                self._advancing.release()

    def close(self) -> None:
        """Cancel it, and wait."""
        self.cancel(wait=True)

    def _end(self) -> None:
        self._pieces.close()

    def __next__(self) -> Piece:
        return self._advance()

    def _advance(self) -> Piece:
        try:
            with self._advancing:
                return next(self._pieces)
        finally:
            if self._state.is_cancelled:
                self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        return await self._off_the_loop(self)

    async def _off_the_loop(self, pieces: Iterator[Piece]) -> Piece:
        try:
            piece = await asyncio.to_thread(next, pieces, None)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece
