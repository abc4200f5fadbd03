"""One power configuration for a session, whatever the number of threads that make requests of it."""

import contextlib
import difflib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from inlay.backends.cpu.onnx_session import GraphSession, PoweredSession
from inlay.errors import InputError

# The modes go from the least demanding to the most, by the voltage that each asks for. "default" asks for none.
MODES = (
    "extreme_power_saver",
    "low_power_saver",
    "power_saver",
    "high_power_saver",
    "low_balanced",
    "default",
    "balanced",
    "high_performance",
    "sustained_high_performance",
    "burst",
)
MAX_RPC_LATENCY = 65_535
_DEMAND = {mode: rank for rank, mode in enumerate(MODES)}
# Asked to go back to "default", the provider aborts the process.
_FOR_DEFAULT = "balanced"


class Setting(NamedTuple):
    mode: str
    # The latency is in microseconds, and less is more demanding.
    rpc_latency: int | None = None


@dataclass(frozen=True)
class PowerState:
    """A session's power configuration at one moment."""

    # This mode and this latency are in force.
    mode: str
    rpc_latency: int | None
    # This is the mode of a run that names none.
    default: str
    # This is the mode between runs.
    idle: str
    # The runs in flight have requested these modes. The most demanding comes first.
    wishes: tuple[str, ...]
    # The setting has changed so many times since the session opened.
    changes: int
    # This is False on the CPU and the GPU, which have no such modes.
    applied: bool
    # This is also False while a run asks for a latency of its own that some graphs cannot send, as they share a binary.
    rpc_latency_applied: bool = False


def checked_mode(mode: object) -> str:
    if isinstance(mode, str) and mode in _DEMAND:
        return mode
    cause = f"there is no power mode {mode!r}."
    nearest = difflib.get_close_matches(str(mode).lower(), MODES, n=1)
    if nearest:
        cause += f' The nearest is "{nearest[0]}".'
    raise InputError(cause, f"use one of {', '.join(reversed(MODES))}")


def checked_latency(latency: object) -> int | None:
    if latency is None or (type(latency) is int and 1 <= latency <= MAX_RPC_LATENCY):
        return latency
    raise InputError(f"the RPC latency is {latency!r}.", f"give whole microseconds, from 1 to {MAX_RPC_LATENCY:,}")


class Governor:
    """Keeps the most demanding request in force, or else the idle setting. It calls `send` under the lock, on a change.

    The lock must be reentrant: the collector can end an abandoned generation's request in the middle of any call.
    """

    def __init__(
        self,
        default: Setting,
        idle_mode: str,
        send: Callable[[Setting], None] | None,
        lock: AbstractContextManager[object],
        *,
        every_graph_sends: bool = True,
    ) -> None:
        self._every_graph_sends = every_graph_sends
        self._default = default
        self._idle = default._replace(mode=idle_mode)
        self._send = send
        self._lock = lock
        self._is_applied = send is not None
        self._requests: dict[Setting, int] = {}
        # The provider opens a graph in the mode "default".
        self._in_force: Setting | None = default._replace(mode="default")
        self._changes = 0
        self._is_settling = False
        self._is_closed = False
        self._settle()
        self._changes = 0

    def request(self, mode: str | None, rpc_latency: int | None) -> Setting:
        """What a run with these overrides asks for."""
        if mode is None and rpc_latency is None:
            return self._default
        if mode is None:
            mode = self._default.mode
        else:
            mode = checked_mode(mode)
        return Setting(mode, checked_latency(rpc_latency) or self._default.rpc_latency)

    def begin(self, request: Setting) -> None:
        """Put at least the request in force, until `end`."""
        with self._lock:
            self._requests[request] = self._requests.get(request, 0) + 1
            if request != self._in_force or len(self._requests) > 1:
                try:
                    self._settle()
                except BaseException:
                    self._drop(request)
                    raise

    def end(self, request: Setting) -> None:
        with self._lock:
            self._drop(request)
            if self._requests or self._in_force != self._idle:
                self._settle()

    def holding(self, mode: str | None, rpc_latency: int | None) -> AbstractContextManager[None]:
        """Check these overrides now, and return what keeps their request in force while it is entered."""
        return self._held(self.request(mode, rpc_latency))

    @contextlib.contextmanager
    def _held(self, request: Setting) -> Iterator[None]:
        self.begin(request)
        try:
            yield
        finally:
            self.end(request)

    def close(self) -> None:
        """Fall back to idle for good, whatever requests are left."""
        with self._lock:
            self._is_closed = True
            try:
                self._settle()
            finally:
                self._send = None

    @property
    def state(self) -> PowerState:
        with self._lock:
            wishes = []
            # The loop goes over a copy, as the collector can end a request meanwhile.
            for request, count in list(self._requests.items()):
                wishes.extend([request.mode] * count)
            if self._is_closed:
                wishes.clear()
            wishes.sort(key=_DEMAND.__getitem__, reverse=True)
            setting = self._in_force or self._wanted()
            latency_reaches_all = self._every_graph_sends or setting.rpc_latency == self._default.rpc_latency
            return PowerState(
                mode=setting.mode,
                rpc_latency=setting.rpc_latency,
                default=self._default.mode,
                idle=self._idle.mode,
                wishes=tuple(wishes),
                changes=self._changes,
                applied=self._is_applied,
                rpc_latency_applied=self._is_applied and latency_reaches_all,
            )

    def _drop(self, request: Setting) -> None:
        self._requests[request] -= 1
        if not self._requests[request]:
            del self._requests[request]

    def _wanted(self) -> Setting:
        """The most demanding mode and the least latency of the requests, or else the idle setting."""
        requests = list(self._requests)
        if self._is_closed or not requests:
            requests = [self._idle]
        modes = [request.mode for request in requests]
        latencies = [request.rpc_latency for request in requests if request.rpc_latency]
        wanted = Setting(max(modes, key=_DEMAND.__getitem__), min(latencies, default=None))
        if wanted.mode == "default" and wanted != self._in_force:
            return wanted._replace(mode=_FOR_DEFAULT)
        return wanted

    def _settle(self) -> None:
        if self._is_settling:  # The call that was interrupted goes round again.
            return
        self._is_settling = True
        try:
            while (wanted := self._wanted()) != self._in_force:
                self._in_force = None  # If sending fails, nothing is known, and the next change sends it all.
                if self._send:
                    self._send(wanted)
                self._in_force = wanted
                self._changes = self._changes + 1
        finally:
            self._is_settling = False


def governor_of(sessions: Iterable[GraphSession], default: Setting, idle: str) -> Governor:
    """One governor for all of a bundle's graphs. Each binary has a power id, and all get the same setting."""
    graphs = [session for session in sessions if isinstance(session, PoweredSession)]
    owners = [graph for graph in graphs if graph.has_power_id]
    lock = threading.RLock()
    for graph in owners:
        graph.power_lock = lock

    def send(setting: Setting) -> None:
        for graph in owners:
            graph.set_power(setting.mode, setting.rpc_latency)

    every_graph_sends = owners == graphs
    if not owners:
        return Governor(default, idle, None, lock, every_graph_sends=every_graph_sends)
    return Governor(default, idle, send, lock, every_graph_sends=every_graph_sends)
