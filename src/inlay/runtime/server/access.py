"""Who may ask, how much, and how many at once."""

import asyncio
import contextlib
import hmac
import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from starlette.requests import Request

from inlay.runtime.server.requests import ApiError

MAX_REQUEST_BYTES = 2**20
SECONDS_FOR_A_BODY = 30


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_caller(request: Request, api_key: str | None) -> None:
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        given_key = given.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given_key, api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong.", "invalid_api_key")
        return
    # With no key, a web page in the user's browser could call too: directly, or by a name that it points here.
    host = request.headers.get("host", "localhost")
    origin = request.headers.get("origin", "//localhost")
    if not _is_loopback_url(f"//{host}") or not _is_loopback_url(origin):
        raise ApiError(403, "with no API key, this server answers only to localhost; start it with --api-key.")


def _is_loopback_url(url: str) -> bool:
    try:
        hostname = urlsplit(url).hostname
    except ValueError:
        return False
    return is_loopback(hostname or "")


async def read_body(request: Request, limit: int = MAX_REQUEST_BYTES, seconds: float | None = None) -> bytes:
    seconds = seconds or SECONDS_FOR_A_BODY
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


class Queue:
    """`parallel` answers are made at once, and `waiting` more requests may wait, first come first served."""

    def __init__(self, parallel: int, waiting: int) -> None:
        self.turn = asyncio.Semaphore(parallel)
        self._room = parallel + waiting
        self._admitted = 0

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self._admitted == self._room:
            message = f"the server already has {self._room} requests; try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1
