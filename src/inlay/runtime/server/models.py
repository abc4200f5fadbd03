"""The bundles that a server has open, and which of them answers a request."""

import asyncio
import re
from collections.abc import Iterable, Sequence

from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.limits import Places
from inlay.runtime.session import Session

# A client that was told of no model sends one of OpenAI's, as the Agents SDK and LangChain do.
_ONE_OF_OPENAIS = re.compile(r"gpt-\d.*|text-embedding-(ada|\d).*|whisper-\d+")


class ServedModel:
    """An open bundle. Each has a queue of its own, so that one model's long answers hold up no other model.

    `parallel` requests have a turn at once, and `waiting` more may wait for one, first come first served.
    """

    def __init__(self, name: str, session: Session, runner: type, *, parallel: int, waiting: int) -> None:
        self.name = name
        self.session = session
        self.runner = runner
        self.turn = asyncio.Semaphore(parallel)
        self.places = Places(parallel + waiting)
        # Any request may be busy in a thread. One that has a turn may be waiting in another for its step to end.
        self.most_threads = self.places.count + parallel


def model_named(name: str, served: Sequence[ServedModel]) -> ServedModel:
    for model in served:
        if model.name == name:
            return model
    raise ApiError(404, f'this server has no model "{name}"; it has {names_of(served)}.', "model_not_found", "model")


def choose_model(name: str | None, served: Sequence[ServedModel], able: Sequence[ServedModel]) -> ServedModel:
    """The model for a request, among those that are `able` to answer its route."""
    if len(served) == 1:
        return able[0]
    is_served = any(model.name == name for model in served)
    if not name or (_ONE_OF_OPENAIS.fullmatch(name) and not is_served):
        if len(able) > 1:
            message = f'several models answer this route; set "model" to one of {names_of(able)}.'
            raise ApiError(400, message, "model_not_found", "model")
        return able[0]
    model = model_named(name, served)
    if model not in able:
        raise ApiError(400, f'"{name}" does not answer this route; use {names_of(able)}.', param="model")
    return model


def names_of(models: Iterable[ServedModel]) -> str:
    return ", ".join(f'"{model.name}"' for model in models)
