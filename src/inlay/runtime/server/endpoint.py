"""What every route does with a request: read it, choose its model, take a place, and work until its client leaves."""

import asyncio
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inlay.runtime.server.limits import Places, read_body
from inlay.runtime.server.models import ServedModel, choose_model
from inlay.runtime.server.requests import Asked, parse_request
from inlay.runtime.server.threads import in_thread
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.verbs import Transcript

_Work = TypeVar("_Work", Generation, Transcript)


class Endpoint(ABC, Generic[Asked]):
    """An ASGI endpoint, so that it can listen for the client's leaving while it waits and works.

    Args:
        served: All of the server's models.
        able: Those that answer this route.
        uploads: The places for its requests, if they may hold a recording or photos.
    """

    kind: type[Asked]

    def __init__(self, served: Sequence[ServedModel], able: Sequence[ServedModel], uploads: Places | None) -> None:
        self._served = served
        self._able = able
        self._uploads = uploads

    async def parse(self, headers: Headers, body: bytes) -> Asked:
        if self._uploads:
            return await in_thread(lambda: parse_request(body, self.kind))
        return parse_request(body, self.kind)

    @abstractmethod
    async def answer(self, model: ServedModel, asked: Asked, send: Send) -> Response | None:
        """Return the reply, or send it as a stream, which must happen within the request's turn."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)

        async def reply(model: ServedModel, asked: Asked) -> None:
            response = await self.answer(model, asked, send)
            if response:
                await response(scope, receive, send)

        # A client may leave before its whole body has come.
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
            if self._uploads:
                # This place is taken before the body is read, so that only so many uploads are ever in memory.
                held.enter_context(self._uploads.take())
            asked = await self.parse(request.headers, await read_body(request, is_upload=self._uploads is not None))
            model = choose_model(asked.model, self._served, self._able)
            held.enter_context(model.places.take())
            await _unless_the_client_leaves(reply(model, asked), receive)


def json_response(document: object) -> Response:
    return Response(json.dumps(document), media_type="application/json")


@contextlib.asynccontextmanager
async def turn_for(model: ServedModel, start: Callable[[], Awaitable[_Work]]) -> AsyncIterator[_Work]:
    """Starting is work too, such as to decode a recording or compile a grammar, so it waits for the turn."""
    async with model.turn:
        work = await start()
        try:
            yield work
        finally:  # The turn passes on only once the step in hand has ended.
            work.cancel()
            await in_thread(work.close)


async def _unless_the_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Do the work, and cancel it if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return

    working = asyncio.create_task(work)
    listening = asyncio.create_task(wait_for_disconnect())
    tasks = [working, listening]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
        await asyncio.wait(tasks)
    if not working.cancelled():
        working.result()
