"""End what would otherwise never end: a connection that sends no request, and answers when the server must stop."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.streams import LAST_EVENT, event

SECONDS_FOR_HEADERS = 10
SECONDS_TO_FINISH = 5
# After that, the model's step in hand gets this long, as it cannot be interrupted.
_SECONDS_FOR_A_STEP = 60


class _HeaderTimeoutProtocol(H11Protocol):
    """uvicorn waits for a request's headers without a limit."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_headers()

    def on_response_complete(self) -> None:
        self._wait_for_headers()
        super().on_response_complete()

    def _wait_for_headers(self) -> None:
        # uvicorn starts a new cycle once a request's headers have come.
        last_cycle = self.cycle

        def close_if_idle() -> None:
            if self.cycle is last_cycle:
                self.transport.close()

        self.loop.call_later(SECONDS_FOR_HEADERS, close_if_idle)


class Server(uvicorn.Server):
    """After a signal, the answers in hand get a few seconds. Those that need more end with an error of the API's."""

    def __init__(self, app: ASGIApp, threads: int) -> None:
        self._app = app
        self._threads = threads
        self._time_is_up = asyncio.Event()
        super().__init__(
            uvicorn.Config(
                self._until_time_is_up,
                interface="asgi3",
                http=_HeaderTimeoutProtocol,
                log_level="warning",
                lifespan="off",
                timeout_graceful_shutdown=SECONDS_TO_FINISH + _SECONDS_FOR_A_STEP,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # asyncio's own pool has a few threads for each core, which one model's answers could all take.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self._threads))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SECONDS_TO_FINISH, self._time_is_up.set)
        await super().shutdown(sockets)

    async def _until_time_is_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_sent: Message | None = None

        async def send_and_record(message: Message) -> None:
            nonlocal last_sent
            last_sent = message
            await send(message)

        async def work() -> None:
            await self._app(scope, receive, send_and_record)

        working = asyncio.create_task(work())
        waiting = asyncio.create_task(self._time_is_up.wait())
        try:
            await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # A second signal leaves no time at all.
            pass
        finally:
            waiting.cancel()
        if working.done() and not working.cancelled():
            working.result()
            return

        working.cancel()
        await asyncio.wait([working])
        refusal = ApiError(503, "the server is stopping.", "server_stopping")
        if last_sent is None:
            await refusal.response()(scope, receive, send)
        elif last_sent.get("more_body") or last_sent["type"] == "http.response.start":
            # A stream has begun, so the error can only be its last event.
            await send({"type": "http.response.body", "body": event(refusal.document) + LAST_EVENT})
