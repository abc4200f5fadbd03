"""The routes."""

import functools
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from inlay.errors import InlayError
from inlay.runtime.server.access import Guard
from inlay.runtime.server.completions import ChatCompletions, TextCompletions
from inlay.runtime.server.embeddings import Embeddings
from inlay.runtime.server.endpoint import Endpoint, json_response
from inlay.runtime.server.errors import ApiError, as_api_error
from inlay.runtime.server.limits import Places
from inlay.runtime.server.models import ServedModel, model_named
from inlay.runtime.server.reranking import Rerankings
from inlay.runtime.server.responses import Responses
from inlay.runtime.server.responses.items import SEND_IT_ALL
from inlay.runtime.server.transcriptions import Transcriptions
from inlay.tasklib.verbs import Embeds, Generates, Reranks, Transcribes


@dataclass(frozen=True)
class _Service:
    """The routes that a bundle answers if its runner has the verb."""

    verb: type
    subject: str
    # This is a model whose bundle would.
    example: str
    endpoints: Mapping[str, type[Endpoint[Any]]]


_SERVICES = (
    _Service(
        Generates,
        "a language model",
        "ibm-granite/granite-4.0-350m",
        {"/v1/chat/completions": ChatCompletions, "/v1/responses": Responses, "/v1/completions": TextCompletions},
    ),
    _Service(Embeds, "a text embedder", "sentence-transformers/all-MiniLM-L6-v2", {"/v1/embeddings": Embeddings}),
    # Cohere's newer client asks at /v2, and those of Text Embeddings Inference at the root.
    _Service(
        Reranks,
        "a reranker",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Rerankings),
    ),
    _Service(Transcribes, "a speech model", "openai/whisper-base", {"/v1/audio/transcriptions": Transcriptions}),
)
SERVED_VERBS = tuple(service.verb for service in _SERVICES)


def make_app(served: Sequence[ServedModel], *, api_key: str | None = None, origins: Collection[str] = ()) -> ASGIApp:
    """Pages of the `origins` may call it, beside those of localhost."""
    started = int(time.time())

    def card(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": started, "owned_by": "inlay"}

    async def list_models(_request: Request) -> Response:
        return json_response({"object": "list", "data": [card(model) for model in served]})

    async def one_model(request: Request) -> Response:
        if not request.path_params["model"]:
            return await list_models(request)
        return json_response(card(model_named(request.path_params["model"], served)))

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{request.method} {request.url.path}: {error.detail}; use {_paths_of(served)}."
        return ApiError(error.status_code, message).response()

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", one_model),
        Route("/v1/responses/{stored:path}", _not_stored, methods=["GET", "POST", "DELETE"]),
    ]
    for service in _SERVICES:
        routes += _routes_of(service, served)
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, InlayError, Exception), _error_response)
    return Guard(Starlette(routes=routes, exception_handlers={**handlers, HTTPException: no_route}), api_key, origins)


def _routes_of(service: _Service, served: Sequence[ServedModel]) -> list[Route]:
    able = [model for model in served if issubclass(model.runner, service.verb)]
    if not able:
        refuse = functools.partial(_no_bundle, service, served)
        return [Route(path, refuse, methods=["POST"]) for path in service.endpoints]

    uploads = None
    if service.verb is Transcribes or any(model.session.takes_photos for model in able):
        # Which model an upload is for is known only once it has been read.
        uploads = Places(sum(model.places.count for model in able))
    routes = []
    for path, endpoint in service.endpoints.items():
        routes.append(Route(path, endpoint(served, able, uploads), methods=["POST"]))
    return routes


def _paths_of(served: Iterable[ServedModel]) -> str:
    paths = []
    for service in _SERVICES:
        if any(issubclass(model.runner, service.verb) for model in served):
            paths += [path for path in service.endpoints if path.startswith("/v1/")]
    return " or ".join(paths)


async def _no_bundle(service: _Service, served: Sequence[ServedModel], request: Request) -> Response:
    raise ApiError(
        400,
        f"{request.url.path} needs the bundle of {service.subject}, and this server has none. Build one, such as of "
        f"{service.example}, and add its folder to `inlay serve`; or use {_paths_of(served)}.",
        param="model",
    )


async def _not_stored(request: Request) -> Response:
    raise ApiError(404, f"there is no {request.url.path}; {SEND_IT_ALL} to /v1/responses.")


async def _error_response(_request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
