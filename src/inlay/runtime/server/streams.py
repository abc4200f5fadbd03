"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Send

from inlay.errors import InlayError
from inlay.runtime.server.errors import as_api_error

# Without a limit, a client that stops reading would hold its turn, and its power mode, for ever.
SECONDS_FOR_A_READER = 60
LAST_EVENT = b"data: [DONE]\n\n"
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def event(document: object) -> bytes:
    """JSON's escapes keep the model's line breaks from ending the event."""
    return b"data: " + json.dumps(document).encode() + b"\n\n"


async def until_done(chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
    """The events of a stream that ends with [DONE]. Its status has been sent, so an error is one of them."""
    try:
        async for chunk in chunks:
            yield event(chunk)
    except InlayError as error:
        yield event(as_api_error(error).document)
    yield LAST_EVENT


async def send_stream(events: AsyncIterator[bytes], send: Send) -> None:
    async def write(body: bytes, *, more: bool) -> None:
        async with asyncio.timeout(SECONDS_FOR_A_READER):
            await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    try:
        async for body in events:
            await write(body, more=True)
        await write(b"", more=False)
    except TimeoutError:
        return
