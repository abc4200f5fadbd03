"""Work off the event loop that does not outlive its request."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result], stop: Callable[[], None] = lambda: None) -> Result:
    """When this is cancelled, it calls `stop` and waits for the work to end.

    `asyncio.to_thread` alone would return at once, so the turn would pass on while its thread was still busy.
    """
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        stop()
        await asyncio.gather(running, return_exceptions=True)
        raise
    return running.result()
