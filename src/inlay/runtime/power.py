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

# From the least demanding to the most, by the voltage that each asks for. "default" asks for none.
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
    rpc_latency: int | None = None  # microseconds; less is more demanding


@dataclass(frozen=True)
class PowerState:
    mode: str  # in force now
    rpc_latency: int | None
    default: str  # for a run that names none
    idle: str  # between runs
    wishes: tuple[str, ...]  # the modes requested by the runs in flight, the most demanding first
    changes: int  # how often the setting has changed since the session opened
    applied: bool  # False on the CPU and the GPU, which have no such modes
    # False as well while a run asks for a latency of its own, and some graphs cannot send it, as they share a binary.
    rpc_latency_applied: bool = False


def checked_mode(mode: object) -> str:
    if isinstance(mode, str) and mode in _DEMAND:
        return mode
    nearest = difflib.get_close_matches(str(mode).lower(), MODES, n=1)
    raise InputError(
        f"there is no power mode {mode!r}." + (f' The nearest is "{nearest[0]}".' if nearest else ""),
        f"use one of {', '.join(reversed(MODES))}",
    )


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
        self._in_force: Setting | None = default._replace(mode="default")  # as the provider opens
        self._changes = 0
        self._is_settling = False
        self._is_closed = False
        self._settle()
        self._changes = 0

    def request(self, mode: str | None, rpc_latency: int | None) -> Setting:
        """What a run with these overrides asks for."""
        if mode is None and rpc_latency is None:
            return self._default
        mode = self._default.mode if mode is None else checked_mode(mode)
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
            requests = [request.mode for request, count in list(self._requests.items()) for _ in range(count)]
            listed = () if self._is_closed else tuple(sorted(requests, key=_DEMAND.__getitem__, reverse=True))
            mode, latency = self._in_force or self._wanted()
            has_latency = self._is_applied and (self._every_graph_sends or latency == self._default.rpc_latency)
            return PowerState(
                mode, latency, self._default.mode, self._idle.mode, listed, self._changes, self._is_applied, has_latency
            )

    def _drop(self, request: Setting) -> None:
        self._requests[request] -= 1
        if not self._requests[request]:
            del self._requests[request]

    def _wanted(self) -> Setting:
        requests = [] if self._is_closed else list(self._requests)
        mode = max((request.mode for request in requests), key=_DEMAND.__getitem__, default=self._idle.mode)
        latencies = (request.rpc_latency for request in requests or [self._idle] if request.rpc_latency)
        wanted = Setting(mode, min(latencies, default=None))
        return wanted._replace(mode=_FOR_DEFAULT) if mode == "default" and wanted != self._in_force else wanted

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
    graphs = [each for each in sessions if isinstance(each, PoweredSession)]
    owners = [graph for graph in graphs if graph.has_power_id]
    lock = threading.RLock()
    for graph in owners:
        graph.power_lock = lock

    def send(setting: Setting) -> None:
        for graph in owners:
            graph.set_power(*setting)

    return Governor(default, idle, send if owners else None, lock, every_graph_sends=owners == graphs)
