"""How much a request may hold, and how many are let in at once."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.requests import Request

from inlay.runtime.server.errors import ApiError

MAX_REQUEST_BYTES = 2**20
SECONDS_FOR_A_BODY = 30
# An upload is a request that may hold a recording or photos. OpenAI has the same limit for a recording.
MAX_UPLOAD_BYTES = 25 * 2**20
SECONDS_FOR_AN_UPLOAD = 300
# So many texts may be embedded or reranked in one request.
MAX_TEXTS = 2048


async def read_body(request: Request, *, is_upload: bool) -> bytes:
    limit = MAX_REQUEST_BYTES
    seconds = SECONDS_FOR_A_BODY
    if is_upload:
        limit = MAX_UPLOAD_BYTES
        seconds = SECONDS_FOR_AN_UPLOAD
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    message = f"the request is larger than the limit of {limit:,} bytes."
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the request did not arrive within {seconds} seconds.") from None
    return bytes(body)


class Places:
    """Room for so many requests. One more is refused, and does not wait."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._taken = 0

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if self._taken == self.count:
            message = f"the server already has {self.count} requests of this kind; try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1
