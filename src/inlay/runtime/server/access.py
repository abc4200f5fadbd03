"""Who may ask: whoever has the key, and from a browser only the pages of localhost and of named origins."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from inlay.errors import InputError
from inlay.runtime.server.errors import ApiError

_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_loopback_url(url: str) -> bool:
    try:
        hostname = urlsplit(url).hostname
    except ValueError:
        return False
    return is_loopback(hostname or "")


def checked_origin(given: str) -> str:
    """The origin as a browser sends it: in lower case and ASCII, with no slash at its end and no default port."""
    refusal = InputError(
        f'"{given}" is not the origin of a page.',
        "give --allow-origin one scheme and host, and any port, as in https://app.example.com:8443",
    )
    try:
        url = urlsplit(given.strip())
        port = url.port
        host = (url.hostname or "").encode("idna").decode()
    except ValueError:
        raise refusal from None
    has_more = url.path.strip("/") or url.query or url.fragment or url.username
    if not url.scheme or not host or "*" in host or has_more:
        raise refusal
    if ":" in host:  # An IPv6 address goes in brackets.
        host = f"[{host}]"
    if port in (None, _DEFAULT_PORTS.get(url.scheme)):
        return f"{url.scheme}://{host}"
    return f"{url.scheme}://{host}:{port}"


class Guard(CORSMiddleware):
    """It stands around the whole application, so that a page can read errors too."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        super().__init__(
            self._if_it_has_the_key,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("retry-after",),
        )
        self._guarded = app
        self._api_key = api_key

    def is_allowed_origin(self, origin: str) -> bool:
        return _is_loopback_url(origin) or origin in self.allow_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._guarded(scope, receive, send)
            return
        # CORS alone would only hide the reply from a page, after the work had been done.
        refusal = self._refusal_of_a_page(Headers(scope=scope))
        if refusal:
            await refusal.response()(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def _refusal_of_a_page(self, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is not None and not self.is_allowed_origin(origin):
            return ApiError(403, f"a page of {origin} may not call this server; name it with --allow-origin.")
        # A page could point a name of its own here, and would then be of the server's own origin.
        if not self._api_key and not _is_loopback_url(f"//{headers.get('host', 'localhost')}"):
            return ApiError(403, "with no API key, this server answers only to localhost; start it with --api-key.")
        return None

    async def _if_it_has_the_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A browser's preflight request has no key, and has been answered before this."""
        if self._api_key:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            given_key = given.strip().encode("latin-1")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given_key, self._api_key.encode()):
                refusal = ApiError(401, "the API key is missing or wrong.", "invalid_api_key")
                await refusal.response()(scope, receive, send)
                return
        await self._guarded(scope, receive, send)
