"""`inlay serve`: listen, open the bundles, and answer until a signal comes."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from inlay import progress
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.results import On, Place
from inlay.runtime.server.access import checked_origin, is_loopback
from inlay.runtime.server.app import SERVED_VERBS, make_app
from inlay.runtime.server.fit import check_fit
from inlay.runtime.server.lifetime import Server
from inlay.runtime.server.models import ServedModel
from inlay.runtime.session import Session, can_draft
from inlay.tasklib.registry import task_of


@dataclass(frozen=True)
class RunningModel:
    model: str
    ran_on: Place
    ran: str


@dataclass(frozen=True)
class Serving(RunningModel):
    """A server that is ready. The fields of a model that it has itself are those of the first."""

    url: str
    models: list[RunningModel]
    # These sentences say whether several bundles fit the NPU together.
    fit: list[str]


def serve(
    folders: Sequence[Path],
    *,
    host: str,
    port: int,
    api_key: str | None,
    origins: Sequence[str],
    parallel: int,
    waiting: int,
    on: On,
    power: str,
    idle_power: str | None,
    drafts: bool | None,
    announce: Callable[[Serving], None],
) -> None:
    if not api_key and not is_loopback(host):
        raise InputError(
            f"{host or 'that address'} can be reached from other machines, so it needs an API key.",
            "set INLAY_API_KEY, or add --api-key",
        )
    origins = [checked_origin(origin) for origin in origins]
    bundles = _by_name(folders)
    loaders = {name: loader_for(bundle) for name, bundle in bundles.items()}
    fit = check_fit(loaders, on)
    drafting = [name for name, bundle in bundles.items() if can_draft(bundle)]
    if drafts and not drafting:
        raise InputError(
            "no bundle has a graph for drafts.", "leave out --drafts, or build a language model with --draft-length"
        )

    with _bind(host, port) as listener, contextlib.ExitStack() as sessions:
        served = []
        running = []
        for name, bundle in bundles.items():
            its_drafts = drafts if name in drafting else False
            session = Session(bundle.folder, on=on, power=power, idle_power=idle_power, drafts=its_drafts)
            sessions.enter_context(session)
            served.append(ServedModel(name, session, task_of(bundle).runner, parallel=parallel, waiting=waiting))
            running.append(RunningModel(name, session.on, loaders[name].describe(session.on)))
        app = make_app(served, api_key=api_key, origins=origins)
        listener.listen()
        # Once it has finished the answers in hand, uvicorn raises the signal that stopped it.
        with progress.silenced(), contextlib.suppress(KeyboardInterrupt):
            announce(Serving(**vars(running[0]), url=_base_url(host, listener), models=running, fit=fit))
            Server(app, threads=sum(model.most_threads for model in served)).run([listener])


def _by_name(folders: Sequence[Path]) -> dict[str, Bundle]:
    """The bundles, by the names that requests give as their `model`."""
    bundles: dict[str, Bundle] = {}
    for folder in folders:
        bundle = Bundle.open(folder)
        task = task_of(bundle)
        if not issubclass(task.runner, SERVED_VERBS):
            raise InputError(
                f"{folder} is of {task.subject}, "
                "and only language models, text embeddings, rerankers and speech models are served.",
                "use `inlay run`",
            )
        name = bundle.folder.resolve().name
        if name in bundles:
            raise InputError(
                f'{bundles[name].folder} and {folder} would both be served as the model "{name}".',
                "give each bundle once, in a folder with a name of its own",
            )
        bundles[name] = bundle
    return bundles


def _base_url(host: str, listener: socket.socket) -> str:
    """The port is read from the socket, as the system chooses it when 0 is asked for."""
    port = listener.getsockname()[1]
    if ":" in host:  # An IPv6 address goes in brackets.
        return f"http://[{host}]:{port}/v1"
    return f"http://{host}:{port}/v1"


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port. That is done before the bundles are opened, which can take minutes."""
    family = socket.AF_INET
    if ":" in host:
        family = socket.AF_INET6
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}.", "choose another --port or --host"
        ) from None
    return listener
