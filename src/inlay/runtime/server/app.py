"""The routes."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from inlay.errors import InlayError, InputError
from inlay.runtime.server import transcriptions
from inlay.runtime.server.access import Queue, check_caller, read_body
from inlay.runtime.server.embeddings import EmbeddingRequest, embed
from inlay.runtime.server.replies import LAST_EVENT, Reply, event
from inlay.runtime.server.requests import ApiError, ChatRequest, CompletionRequest, parse_request
from inlay.runtime.server.threads import in_thread
from inlay.runtime.session import Session
from inlay.tasklib.chat.answers import Generation, NonFiniteLogitsError
from inlay.tasklib.chat.prompts import PromptTooLongError
from inlay.tasklib.verbs import Embeds, Generates, Transcribes, Transcript

SERVED_VERBS = (Generates, Embeds, Transcribes)
# Without a limit, a client that stops reading would hold its turn, and its power mode, for ever.
SECONDS_FOR_A_READER = 60
_HEADERS_BY_STATUS = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_Work = TypeVar("_Work", Generation, Transcript)
_log = logging.getLogger("uvicorn.error")


def make_app(
    session: Session, runner: type, model: str, *, api_key: str | None, parallel: int, waiting: int
) -> Starlette:
    """The routes that answer are those of the verbs that the session's `runner` has."""
    queue = Queue(parallel, waiting)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "inlay"}

    async def models(request: Request) -> Response:
        check_caller(request, api_key)
        wanted = request.path_params.get("model")
        if wanted not in (None, model):
            raise ApiError(404, f'this server has only the model "{model}".', "model_not_found", "model")
        if wanted:
            return _json(card)
        return _json({"object": "list", "data": [card]})

    async def not_served(request: Request) -> Response:
        check_caller(request, api_key)
        raise ApiError(400, f'"{model}" does not answer {request.url.path}; use {" or ".join(served)}.', param="model")

    endpoints = [
        (Generates, "/v1/chat/completions", _Answering(session, model, api_key, queue, ChatRequest)),
        (Generates, "/v1/completions", _Answering(session, model, api_key, queue, CompletionRequest)),
        (Embeds, "/v1/embeddings", _Embedding(session, model, api_key, queue)),
        (Transcribes, "/v1/audio/transcriptions", _Transcribing(session, model, api_key, queue)),
    ]
    routes = [Route("/v1/models", models), Route("/v1/models/{model:path}", models)]
    served: list[str] = []
    for verb, path, endpoint in endpoints:
        if issubclass(runner, verb):
            served.append(path)
            routes.append(Route(path, endpoint, methods=["POST"]))
        else:
            routes.append(Route(path, not_served, methods=["POST"]))
    handled_errors = (ApiError, HTTPException, InlayError, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled_errors, _error_response))


def _json(document: object, status: int = 200) -> Response:
    return Response(json.dumps(document), status, _HEADERS_BY_STATUS.get(status), media_type="application/json")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}; the routes are under /v1.")
    if isinstance(error, InputError):
        code = None
        if isinstance(error, PromptTooLongError):
            code = "context_length_exceeded"
        return ApiError(400, f"{error.cause} Next: {error.next_step}.", code)
    _log.error("%s", error)
    if isinstance(error, NonFiniteLogitsError):  # Unlike a vendor's message, this one names no file of the server's.
        return ApiError(500, f"{error.cause} Next: {error.next_step}.", "non_finite_logits")
    return ApiError(500, "the model could not be run; the server's log has the cause.")


async def _error_response(_request: Request, error: Exception) -> Response:
    api_error = _as_api_error(error)
    return _json(api_error.document, api_error.status)


@dataclass(frozen=True)
class _Endpoint(ABC):
    """An ASGI endpoint, so that it can listen for the client's leaving while it waits and works."""

    session: Session
    model: str
    api_key: str | None
    queue: Queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        check_caller(request, self.api_key)
        with contextlib.suppress(ClientDisconnect):  # It left before its whole body had come.
            await self._serve(request, send)

    @abstractmethod
    async def _serve(self, request: Request, send: Send) -> None: ...

    @contextlib.asynccontextmanager
    async def _turn_for(self, start: Callable[[], Awaitable[_Work]]) -> AsyncIterator[_Work]:
        """Starting is work too, such as to decode a recording or compile a grammar, so it waits for the turn."""
        async with self.queue.turn:
            work = await start()
            try:
                yield work
            finally:  # The turn passes on only once the step in hand has ended.
                work.cancel()
                await in_thread(work.close)


@dataclass(frozen=True)
class _Answering(_Endpoint):
    kind: type[ChatRequest | CompletionRequest]

    async def _serve(self, request: Request, send: Send) -> None:
        with contextlib.ExitStack() as held:
            if self.session.takes_photos:
                # The place is taken before the body is read, so that only so many uploads are ever in memory.
                held.enter_context(self.queue.place())
                limits = transcriptions.MAX_UPLOAD_BYTES, transcriptions.SECONDS_FOR_AN_UPLOAD
                asked = await in_thread(functools.partial(parse_request, await read_body(request, *limits), self.kind))
            else:
                asked = parse_request(await read_body(request), self.kind)
                held.enter_context(self.queue.place())
            await _unless_the_client_leaves(self._answer(asked, request, send), request.receive)

    def _start(self, asked: ChatRequest | CompletionRequest) -> Generation:
        options = asked.options()
        if "temperature" not in self.session.sampling_defaults:
            # Many clients send these values with every request, which must not make a greedy model sample.
            if asked.top_p == 1:
                options["top_p"] = None
            if asked.min_p == 0:
                options["min_p"] = None
        if isinstance(asked, ChatRequest):
            return self.session.generate([message.plain() for message in asked.messages], **options)
        if isinstance(asked.prompt, str):
            return self.session.complete(asked.prompt, **options)
        if len(asked.prompt) != 1:
            raise ApiError(400, "a request takes one prompt.", "unsupported_parameter", "prompt")
        return self.session.complete(asked.prompt[0], **options)

    async def _answer(self, asked: ChatRequest | CompletionRequest, request: Request, send: Send) -> None:
        async def start() -> Generation:
            return await in_thread(lambda: self._start(asked))

        with_logprobs = bool(asked.options()["logprobs"])
        async with self._turn_for(start) as generation:
            reply = Reply(generation, self.model, is_chat=isinstance(asked, ChatRequest), with_logprobs=with_logprobs)
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                await _stream(reply.chunks(with_usage=with_usage), send)
                return
            document = await reply.whole()
        response = _json(document)
        await response(request.scope, request.receive, send)


class _Embedding(_Endpoint):
    async def _serve(self, request: Request, send: Send) -> None:
        asked = parse_request(await read_body(request), EmbeddingRequest)

        async def answer() -> None:
            async with self.queue.turn:
                document = await embed(self.session, self.model, asked)
            response = _json(document)
            await response(request.scope, request.receive, send)

        with self.queue.place():
            await _unless_the_client_leaves(answer(), request.receive)


class _Transcribing(_Endpoint):
    async def _serve(self, request: Request, send: Send) -> None:
        # The place is taken before the body is read, so that only so many uploads are ever in memory.
        with self.queue.place():
            body = await read_body(request, transcriptions.MAX_UPLOAD_BYTES, transcriptions.SECONDS_FOR_AN_UPLOAD)
            asked = await transcriptions.parse_upload(request.headers, body)
            del body
            await _unless_the_client_leaves(self._answer(asked, request, send), request.receive)

    async def _answer(self, asked: transcriptions.TranscriptionRequest, request: Request, send: Send) -> None:
        async with self._turn_for(lambda: transcriptions.start(self.session, asked)) as transcription:
            if asked.stream:
                await _stream(transcriptions.events(transcription), send)
                return
            reply = await transcriptions.whole_reply(transcription, asked.response_format)
        await reply(request.scope, request.receive, send)


async def _stream(chunks: AsyncIterator[dict[str, Any]], send: Send) -> None:
    async def write(body: bytes, *, more: bool = True) -> None:
        async with asyncio.timeout(SECONDS_FOR_A_READER):
            await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for chunk in chunks:
            await write(event(chunk))
    except TimeoutError:
        return
    except InlayError as error:
        await write(event(_as_api_error(error).document))
    await write(LAST_EVENT, more=False)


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
