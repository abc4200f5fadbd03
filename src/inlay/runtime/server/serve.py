"""`inlay serve`: listen, open the bundle, and answer until a signal comes."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

from inlay import progress
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.results import On
from inlay.runtime.server.access import is_loopback
from inlay.runtime.server.app import SERVED_VERBS, make_app
from inlay.runtime.server.lifetime import Server
from inlay.runtime.session import Session
from inlay.tasklib.registry import task_of


def serve(
    folder: Path,
    *,
    host: str,
    port: int,
    api_key: str | None,
    parallel: int,
    waiting: int,
    on: On,
    power: str,
    idle_power: str | None,
    drafts: bool | None,
    announce: Callable[[dict[str, str]], None],
) -> None:
    if not api_key and not is_loopback(host):
        raise InputError(
            f"{host or 'that address'} can be reached from other machines, so it needs an API key.",
            "set INLAY_API_KEY, or add --api-key",
        )
    bundle = Bundle.open(folder)
    task = task_of(bundle)
    if not issubclass(task.runner, SERVED_VERBS):
        raise InputError(
            f"{folder} is of {task.subject}, and only language models, text embeddings and speech models are served.",
            "use `inlay run`",
        )
    name = bundle.folder.resolve().name
    with (
        _bind(host, port) as listener,
        Session(folder, on=on, power=power, idle_power=idle_power, drafts=drafts) as session,
    ):
        app = make_app(session, task.runner, name, api_key=api_key, parallel=parallel, waiting=waiting)
        listener.listen()
        # Once it has finished the answers in hand, uvicorn raises the signal that stopped it.
        with progress.silenced(), contextlib.suppress(KeyboardInterrupt):
            description = loader_for(bundle).describe(session.on)
            announce({"url": _base_url(host, listener), "model": name, "ran_on": session.on, "ran": description})
            Server(app).run([listener])


def _base_url(host: str, listener: socket.socket) -> str:
    """The port is read from the socket, as the system chooses it when 0 is asked for."""
    port = listener.getsockname()[1]
    if ":" in host:  # An IPv6 address goes in brackets.
        return f"http://[{host}]:{port}/v1"
    return f"http://{host}:{port}/v1"


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port. That is done before the bundle is opened, which can take minutes."""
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
